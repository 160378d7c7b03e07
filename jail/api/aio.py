"""`AsyncJail`: the same jail for asyncio."""

import asyncio
import contextlib
import select
import signal
from typing import IO, Any, Literal, Self, Unpack, overload

from jail.api.jail import Jail, Overrides, RunArguments
from jail.api.process import Process
from jail.client import files
from jail.client.exchange import Exchange, encoded
from jail.errors import SetupError
from jail.owner.command import Argv, Call, Command, checked
from jail.policy.options import Options, ProfileLike, StrPath
from jail.result import Result
from jail.threads import in_thread


async def _until(event: asyncio.Event, command: Command) -> None:
    while not event.is_set() and command.report is None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(command.patience()):
                await event.wait()


async def _drive(exchange: Exchange) -> None:
    loop, over, command = asyncio.get_running_loop(), asyncio.Event(), exchange.command

    def unwatch(fd: int) -> None:
        loop.remove_reader(fd)
        loop.remove_writer(fd)

    def on_ready(fd: int) -> None:
        exchange.on_ready(fd)
        if fd not in exchange.waiting:
            unwatch(fd)
            exchange.release(fd)
        if command.report is not None:
            over.set()

    for fd, events in exchange.waiting.items():
        (loop.add_reader if events == select.POLLIN else loop.add_writer)(fd, on_ready, fd)
    try:
        await _until(over, command)
    except asyncio.CancelledError:
        command.send_signal(signal.SIGKILL)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(over.wait(), 12)  # So that its tree is gone when we are.
        raise
    finally:
        for fd in exchange.waiting:
            unwatch(fd)


class AsyncProcess:
    """Made by `AsyncJail.spawn`. Its streams are asyncio's."""

    stdin: asyncio.StreamWriter
    stdout: asyncio.StreamReader
    stderr: asyncio.StreamReader

    def __init__(self, process: Process) -> None:
        self._process = process

    async def _connect(self) -> None:
        loop = asyncio.get_running_loop()
        self.stdout = await self._reader(self._process.stdout)
        self.stderr = await self._reader(self._process.stderr)
        protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader())
        transport, _ = await loop.connect_write_pipe(lambda: protocol, self._process.stdin)
        self.stdin = asyncio.StreamWriter(transport, protocol, None, loop)

    async def _reader(self, pipe: IO[bytes]) -> asyncio.StreamReader:
        reader = asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, pipe)
        return reader

    @property
    def result(self) -> Result[bytes] | None:
        self._process.poll()
        return self._process.result

    @property
    def returncode(self) -> int | None:
        return self._process.poll()

    async def wait(self) -> int:
        """Return the exit code. Cancelling the wait leaves the command running."""
        loop, command = asyncio.get_running_loop(), self._process._command
        while (code := self._process.poll()) is None:
            with command.channel.dup() as channel:  # Its own, so that several tasks can wait.
                loop.add_reader(channel, (ready := asyncio.Event()).set)
                try:
                    await _until(ready, command)
                finally:
                    loop.remove_reader(channel)
        return code

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()


class AsyncJail:
    """`Jail` for asyncio. It opens in `async with`. Cancelling `run` kills that command's tree."""

    def __init__(
        self,
        profile: ProfileLike = "reader",
        workspace: StrPath | None = None,
        **grants: Unpack[Options],
    ) -> None:
        self._open = lambda: Jail(profile, workspace, **grants)
        self._opened: Jail | None = None

    @property
    def _jail(self) -> Jail:
        if self._opened is None:
            raise SetupError("the jail is not open: use `async with jail.AsyncJail(...) as j`")
        return self._opened

    @property
    def id(self) -> str:
        return self._jail.id

    @property
    def workspace(self) -> str:
        return self._jail.workspace

    @property
    def enforced(self) -> dict[str, str]:
        return self._jail.enforced

    @property
    def stage(self) -> str | None:
        return self._jail.stage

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
        data, check = encoded(more.pop("input", None)), more.pop("check", False)
        call = Call.of(command, **more)
        with contextlib.closing(Exchange(self._jail._session, call, data)) as exchange:
            await _drive(exchange)
            return checked(exchange.result(text), call, check)

    async def spawn(self, command: Argv, **overrides: Unpack[Overrides]) -> AsyncProcess:
        started = await in_thread(lambda: self._jail.spawn(command, **overrides), Process.kill)
        process = AsyncProcess(started)
        await process._connect()
        return process

    async def read_file(self, path: StrPath, *, max_size: int = files.MAX_READ) -> bytes:
        return await in_thread(lambda: self._jail.read_file(path, max_size=max_size))

    async def write_file(self, path: StrPath, data: str | bytes) -> None:
        await in_thread(lambda: self._jail.write_file(path, data))

    async def list_dir(self, path: StrPath = ".") -> list[str]:
        return await in_thread(lambda: self._jail.list_dir(path))

    async def close(self) -> None:
        if self._opened:
            await in_thread(self._opened.close)

    async def __aenter__(self) -> Self:
        if self.closed:
            self._opened = await in_thread(self._open, Jail.close)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
