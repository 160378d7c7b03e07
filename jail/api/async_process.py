"""`AsyncProcess`: a spawned command with asyncio's streams."""

import asyncio
import contextlib
import errno
import os
from typing import IO

from jail import threads
from jail.api.process import Process
from jail.result import Result


class _OutputProtocol(asyncio.StreamReaderProtocol):
    def connection_lost(self, error: Exception | None) -> None:
        is_end_of_pty = isinstance(error, OSError) and error.errno == errno.EIO
        super().connection_lost(None if is_end_of_pty else error)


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
    """Made by `AsyncJail.spawn` or `AsyncJail.attach`. Its streams are asyncio's."""

    stdin: asyncio.StreamWriter
    stdout: asyncio.StreamReader
    stderr: asyncio.StreamReader

    def __init__(self, process: Process) -> None:
        self._process = process
        self._outputs: list[asyncio.ReadTransport] = []
        self._exit_code = threads.start(process.wait)

    async def _connect(self) -> None:
        loop = asyncio.get_running_loop()
        self.stdout = await self._reader(self._process.stdout)
        self.stderr = await self._reader(self._process.stderr)
        protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader())
        transport, _ = await loop.connect_write_pipe(lambda: protocol, _Pipe(self._process.stdin))
        self.stdin = asyncio.StreamWriter(transport, protocol, None, loop)

    async def _reader(self, pipe: IO[bytes]) -> asyncio.StreamReader:
        reader = asyncio.StreamReader()
        protocol = _OutputProtocol(reader)
        loop = asyncio.get_running_loop()
        transport, _ = await loop.connect_read_pipe(lambda: protocol, _Pipe(pipe))
        self._outputs.append(transport)
        return reader

    @property
    def id(self) -> str:
        return self._process.id

    @property
    def result(self) -> Result[bytes] | None:
        return self._process.result

    @property
    def returncode(self) -> int | None:
        return self._process.returncode

    async def wait(self) -> int:
        """Return the exit code. Cancelling the wait leaves the command running."""
        return await asyncio.wrap_future(self._exit_code)

    def resize(self, rows: int, columns: int) -> None:
        self._process.resize(rows, columns)

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()

    async def close(self) -> None:
        """As `Process.close`."""
        self._process._give_up()
        with contextlib.suppress(ValueError):  # One from `attach` has left the command running.
            await self.wait()
        if not self.stdin.is_closing():
            self.stdin.transport.abort()
        for transport in self._outputs:
            transport.close()
        self._process.close()
