"""What `AsyncJail` and `AsyncPool` share: each drives its blocking twin in a thread."""

import asyncio
from collections.abc import Callable, Generator
from typing import Any, Literal, Self, Unpack, overload

from jail.api.arguments import Call, RunArguments
from jail.api.jail import Runner
from jail.client.driver import Cancellation
from jail.policy.calls import Argv
from jail.result import Result
from jail.threads import in_thread, on_loop

_TIME_TO_DIE = 12.0


class AsyncRunner:
    _opened: Runner | None = None

    def __init__(self, open_blocking: Callable[[], Runner]) -> None:
        self._open, self._one_opener = open_blocking, asyncio.Lock()
        # For one that opens after its opening was cancelled.
        self._undo: Callable[[Any], None] = lambda opened: opened.close()

    @property
    def blocking(self) -> Runner:
        raise NotImplementedError

    def _needs_opening(self) -> bool:
        return self._opened is None

    async def open(self) -> Self:
        async with self._one_opener:
            if self._needs_opening():
                self._opened = await in_thread(self._open, self._undo)
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.open().__await__()

    async def close(self) -> None:
        if self._opened:
            await in_thread(self._opened.close)

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @overload
    async def run(
        self, command: Argv, *, text: Literal[False] = False, **more: Unpack[RunArguments]
    ) -> Result[bytes]: ...
    @overload
    async def run(
        self, command: Argv, *, text: Literal[True], **more: Unpack[RunArguments]
    ) -> Result[str]: ...
    @overload
    async def run(
        self, command: Argv, *, text: bool, **more: Unpack[RunArguments]
    ) -> Result[Any]: ...
    async def run(self, command: Argv, *, text: bool = False, **more: Any) -> Result[Any]:
        """Cancelling this kills the command, and waits until its tree is gone."""
        call = Call.of(f"{type(self).__name__}.run", command, text, more, awaits=True)
        # The caller's Cancellation may serve other calls, which must outlive this task.
        shared, cancel, runner = call.cancel, Cancellation(), self.blocking
        if shared:
            shared._add_follower(cancel)
        loop = asyncio.get_running_loop()
        on_stdout, on_stderr = (on_loop(callback, loop, cancel) for callback in call.callbacks)
        call = call._replace(cancel=cancel, callbacks=(on_stdout, on_stderr))
        work = asyncio.ensure_future(in_thread(lambda: runner._run(call)))
        work.add_done_callback(lambda _: work.cancelled() or work.exception())  # Marks it as seen.
        try:
            return call.checked(await asyncio.shield(work))
        except asyncio.CancelledError:
            cancel.cancel()
            await asyncio.wait([work], timeout=_TIME_TO_DIE)
            raise
        finally:
            if shared:
                shared._followers.discard(cancel)
