"""`AsyncInterpreter`: the same interpreter for asyncio."""

import asyncio
from collections.abc import Callable
from typing import Self

from jail import AsyncJail, Cancellation
from jail.agents.execution import Execution, RichResult
from jail.agents.interpreter import MAX_OUTPUT, Interpreter
from jail.threads import in_thread, on_loop


class AsyncInterpreter:
    """`Interpreter` for asyncio. Callbacks run on the event loop, and may be async functions."""

    def __init__(
        self, jail: AsyncJail, *, python: str | None = None, max_output: int = MAX_OUTPUT
    ) -> None:
        if not isinstance(jail, AsyncJail):
            raise TypeError("an AsyncInterpreter needs an open AsyncJail")
        self._blocking = Interpreter(jail.blocking, python=python, max_output=max_output)

    async def run_code(
        self,
        code: str,
        *,
        timeout: float | None = None,
        on_stdout: Callable[[str], object] | None = None,
        on_stderr: Callable[[str], object] | None = None,
        on_result: Callable[[RichResult], object] | None = None,
    ) -> Execution:
        """As `Interpreter.run_code`. Cancelling it interrupts the cell."""
        cancel, loop = Cancellation(), asyncio.get_running_loop()
        given = {"on_stdout": on_stdout, "on_stderr": on_stderr, "on_result": on_result}
        callbacks = {name: on_loop(callback, loop, cancel) for name, callback in given.items()}
        try:
            return await in_thread(
                lambda: self._blocking.run_code(code, timeout=timeout, cancel=cancel, **callbacks)
            )
        finally:
            cancel.cancel()

    async def close(self) -> None:
        await in_thread(self._blocking.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
