"""`AsyncJail`: the same jail for asyncio."""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Callable, Generator
from typing import IO, TYPE_CHECKING, Any, Literal, Self, Unpack, overload

from jail.api import arguments
from jail.api.arguments import Call, RunArguments, SpawnArguments
from jail.api.jail import Jail
from jail.api.process import Process
from jail.client import files
from jail.client.driver import Cancellation
from jail.errors import SetupError
from jail.policy import options
from jail.policy.calls import Argv, Timeout
from jail.policy.options import Options, ProfileLike, StrPath
from jail.policy.profile import Profile
from jail.result import Result, Verdict
from jail.threads import in_thread

if TYPE_CHECKING:
    from jail.imagestore.store import Image

_TIME_TO_DIE = 12.0


async def run_in_thread(run: Callable[[Call], Result[Any]], call: Call) -> Result[Any]:
    """Cancelling this kills the command, and waits until its tree is gone."""
    cancel = call.cancel or Cancellation()
    work = asyncio.ensure_future(in_thread(lambda: run(call._replace(cancel=cancel))))
    work.add_done_callback(lambda _: work.cancelled() or work.exception())  # Marks it as seen.
    try:
        return call.checked(await asyncio.shield(work))
    except asyncio.CancelledError:
        cancel.cancel()
        await asyncio.wait([work], timeout=_TIME_TO_DIE)
        raise


class _Pipe:
    """A pipe for an event loop to own.

    uvloop closes the descriptor and then the file object too. By then another thread may have
    been given the same number, so this closes only what is still its pipe.
    """

    def __init__(self, file: IO[bytes]) -> None:
        with file:
            self._fd = os.dup(file.fileno())
        self._identity = os.fstat(self._fd)

    def fileno(self) -> int:
        return self._fd

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(fd), self._identity):
                os.close(fd)


class AsyncProcess:
    """Made by `AsyncJail.spawn`. Its streams are asyncio's."""

    stdin: asyncio.StreamWriter
    stdout: asyncio.StreamReader
    stderr: asyncio.StreamReader

    def __init__(self, process: Process) -> None:
        self._process = process
        self._exit_code: concurrent.futures.Future[int] = concurrent.futures.Future()
        self._exit_code.set_running_or_notify_cancel()  # So that no waiter can cancel it.
        threading.Thread(target=self._wait_in_thread, name="jail-process", daemon=True).start()

    def _wait_in_thread(self) -> None:
        try:
            self._exit_code.set_result(self._process.wait())
        except Exception as error:
            self._exit_code.set_exception(error)

    async def _connect(self) -> None:
        loop = asyncio.get_running_loop()
        self.stdout = await self._reader(self._process.stdout)
        self.stderr = await self._reader(self._process.stderr)
        protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader())
        transport, _ = await loop.connect_write_pipe(lambda: protocol, _Pipe(self._process.stdin))
        self.stdin = asyncio.StreamWriter(transport, protocol, None, loop)

    async def _reader(self, pipe: IO[bytes]) -> asyncio.StreamReader:
        reader = asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, _Pipe(pipe))
        return reader

    @property
    def result(self) -> Result[bytes] | None:
        return self._process.result

    @property
    def returncode(self) -> int | None:
        return self._process.returncode

    async def wait(self) -> int:
        """Return the exit code. Cancelling the wait leaves the command running."""
        return await asyncio.wrap_future(self._exit_code)

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()


class AsyncJail:
    """`Jail` for asyncio. Cancelling `run` kills that command's tree.

    It opens in `async with`, or when it or its `open()` is awaited.
    """

    def __init__(
        self,
        profile: ProfileLike = "reader",
        workspace: StrPath | None = None,
        **grants: Unpack[Options],
    ) -> None:
        options.check_keywords("AsyncJail", grants, Options.__annotations__)
        self._open = lambda: Jail(profile, workspace, **grants)
        self._undo = Jail.close  # For a jail that opens after its opening was cancelled.
        self._opened: Jail | None = None

    @classmethod
    def start(
        cls,
        name: str,
        profile: ProfileLike = "reader",
        workspace: StrPath | None = None,
        *,
        idle: Timeout = None,
        **grants: Unpack[Options],
    ) -> Self:
        """As `Jail.start`. Await it, or use it in `async with`."""
        unopened = cls()
        unopened._open = lambda: Jail.start(name, profile, workspace, idle=idle, **grants)
        unopened._undo = Jail.stop
        return unopened

    @classmethod
    def connect(cls, name: str) -> Self:
        """As `Jail.connect`. Await it, or use it in `async with`."""
        unopened = cls()
        unopened._open = lambda: Jail.connect(name)
        return unopened

    @classmethod
    def of(cls, jail: Jail) -> Self:
        """The same open jail, for asyncio."""
        twin = cls()
        twin._open, twin._opened = lambda: jail, jail
        return twin

    async def open(self) -> Self:
        if self.closed:
            self._opened = await in_thread(self._open, self._undo)
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.open().__await__()

    @property
    def blocking(self) -> Jail:
        """The same open jail, for threads."""
        if self._opened is None:
            raise SetupError("the jail is not open: use `async with jail.AsyncJail(...) as j`")
        return self._opened

    @property
    def id(self) -> str:
        return self.blocking.id

    @property
    def name(self) -> str | None:
        return self.blocking.name

    @property
    def profile(self) -> Profile:
        return self.blocking.profile

    @property
    def workspace(self) -> str:
        return self.blocking.workspace

    @property
    def enforced(self) -> dict[str, str]:
        return self.blocking.enforced

    @property
    def stage(self) -> str | None:
        return self.blocking.stage

    @property
    def closed(self) -> bool:
        return self._opened is None or self._opened.closed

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
        call = Call.of("AsyncJail.run", command, text, more)
        return await run_in_thread(self.blocking._run, call)

    async def spawn(self, command: Argv, **overrides: Unpack[SpawnArguments]) -> AsyncProcess:
        arguments.check_names("AsyncJail.spawn", overrides, SpawnArguments)
        started = await in_thread(lambda: self.blocking.spawn(command, **overrides), Process.kill)
        try:
            process = AsyncProcess(started)
            await process._connect()
        except BaseException:
            started.kill()
            raise
        return process

    async def read_file(self, path: StrPath, *, max_size: int = files.MAX_READ) -> bytes:
        return await in_thread(lambda: self.blocking.read_file(path, max_size=max_size))

    async def write_file(self, path: StrPath, data: str | bytes) -> None:
        await in_thread(lambda: self.blocking.write_file(path, data))

    async def list_dir(self, path: StrPath = ".", *, mark_directories: bool = False) -> list[str]:
        return await in_thread(
            lambda: self.blocking.list_dir(path, mark_directories=mark_directories)
        )

    async def why(
        self, action: Literal["read", "write", "exec", "connect"], target: StrPath
    ) -> Verdict:
        return await in_thread(lambda: self.blocking.why(action, target))

    async def snapshot(self, name: str) -> "Image":
        return await in_thread(lambda: self.blocking.snapshot(name))

    def fork(self, *, agent_id: str | None = None, task_id: str | None = None) -> Self:
        """As `Jail.fork`. Await it, or use it in `async with`."""
        unopened = type(self)()
        unopened._open = lambda: self.blocking.fork(agent_id=agent_id, task_id=task_id)
        return unopened

    async def close(self) -> None:
        if self._opened:
            await in_thread(self._opened.close)

    async def stop(self) -> None:
        if self._opened is None:
            await self.open()
        await in_thread(self.blocking.stop)

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *_: object) -> None:
        await self.close()
