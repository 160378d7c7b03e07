"""Running a command from asyncio: the blocking driver, in a thread."""

import asyncio
from typing import Any, Literal, Unpack, overload

from jail.api.arguments import Call, RunArguments
from jail.api.jail import Runner
from jail.client.driver import Cancellation
from jail.policy.calls import Argv
from jail.result import Result
from jail.threads import in_thread, on_loop

_TIME_TO_DIE = 12.0


class AsyncRunner:
    @property
    def blocking(self) -> Runner:
        raise NotImplementedError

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
