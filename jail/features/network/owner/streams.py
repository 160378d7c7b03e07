"""Byte streams over non-blocking sockets, with and without TLS."""

import asyncio
import contextlib
import functools
import socket
import ssl
import struct
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

CHUNK = 1 << 16


class Activity:
    """When any stream of one connection last moved."""

    def __init__(self) -> None:
        self.at = time.monotonic()


class Stream:
    def __init__(self, sock: socket.socket, activity: Activity) -> None:
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock, self.activity, self.pending = sock, activity, b""
        self.tcp = self  # The stream below any TLS, which keeps the state of the connection.
        self.truncated = False  # It ended without TLS's closing alert, so anyone may have cut it.
        self.finished = self.will_reset = self.write_failed = False
        self._was_reset, self._io_lock = False, threading.Lock()

    def call(self, operation: Callable[[], T], *, writing: bool = False) -> T:
        """Run one non-blocking read or write of the socket, from any thread.

        The kernel reports a reset once, to whichever call comes first. After that a read looks
        like a clean end, so this remembers the reset for it.
        """
        with self._io_lock:
            try:
                result = operation()
            except BlockingIOError:
                raise
            except OSError as error:
                if writing:
                    self.write_failed = True
                # EPIPE means that the peer had ended its data properly before it went away.
                if not isinstance(error, BrokenPipeError):
                    self._was_reset = True
                raise
            if self._was_reset and not writing and not result:
                raise ConnectionResetError("the connection was reset")
            return result

    async def fill(self) -> bool:
        """Wait until `pending` holds something; False at the end. Cancelling it loses nothing."""
        if not self.pending:
            self.pending = await self._receive()
            self.activity.at = time.monotonic()
        return bool(self.pending)

    async def read(self, most: int = CHUNK) -> bytes:
        """Returns b"" at the end. Bytes put back in `pending` come first."""
        await self.fill()
        data, self.pending = self.pending[:most], self.pending[most:]
        return data

    async def read_exactly(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (chunk := await self.read(count - len(data))):
                raise ConnectionResetError("the connection ended early")
            data += chunk
        return data

    async def _receive(self) -> bytes:
        await asyncio.sleep(0)  # A socket that is always ready must not starve the others.
        while True:  # Not `sock_recv`, which can drop what it read when it is cancelled.
            with contextlib.suppress(BlockingIOError):
                return self.call(lambda: self.sock.recv(CHUNK))
            await self.ready()

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self.call(functools.partial(self.sock.send, rest), writing=True) :]
                self.activity.at = time.monotonic()
            except BlockingIOError:
                await self.ready(writing=True)

    async def finish(self) -> None:
        """Tell the peer that it has all of the data."""
        self.finished = True
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_WR)

    async def finish_like(self, source: "Stream") -> None:
        """Pass on the end of `source`, with TLS's closing alert only if that had one."""
        await (self.tcp if source.truncated else self).finish()

    def reset_on_close(self) -> None:
        self.tcp.will_reset = True
        with contextlib.suppress(OSError):
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def is_open_and_idle(self) -> bool:
        """Whether the socket is open with nothing to read."""
        try:
            self.sock.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    async def ready(self, *, writing: bool = False) -> None:
        loop, event, fd = asyncio.get_running_loop(), asyncio.Event(), self.sock.fileno()
        (loop.add_writer if writing else loop.add_reader)(fd, event.set)
        try:
            await event.wait()
        finally:
            (loop.remove_writer if writing else loop.remove_reader)(fd)


class TlsStream(Stream):
    """TLS through memory, so that it can begin with bytes that were already read."""

    def __init__(self, plain: Stream, context: ssl.SSLContext, server_name: str | None) -> None:
        super().__init__(plain.sock, plain.activity)
        self.tcp, self._in, self._out = plain, ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._in, self._out, server_name is None, server_name)
        self._sending = asyncio.Lock()

    async def _flush(self) -> None:
        if self._out.pending:
            async with self._sending:
                await self.tcp.write(self._out.read())

    async def _until_done(self, step: Callable[[], T]) -> T:
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                await self._flush()
                if not (data := await self.tcp.read()):
                    # Not left to OpenSSL, which some Pythons tell to take this for a clean end.
                    raise ssl.SSLEOFError("the connection ended inside TLS") from None
                self._in.write(data)

    async def handshake(self) -> None:
        await self._until_done(self._tls.do_handshake)
        await self._flush()

    async def _receive(self) -> bytes:
        try:
            return await self._until_done(lambda: self._tls.read(CHUNK))
        except ssl.SSLZeroReturnError:
            return b""
        except ssl.SSLEOFError:
            self.truncated = True
            return b""

    async def write(self, data: bytes) -> None:
        self._tls.write(data)
        await self._flush()

    async def finish(self) -> None:
        self.finished = True
        with contextlib.suppress(ssl.SSLError):
            self._tls.unwrap()
        await self._flush()


async def together(*jobs: Coroutine[Any, Any, Any], until: str = asyncio.FIRST_EXCEPTION) -> None:
    """Run jobs side by side. Whatever ends them, none is left running."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=until)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


async def connect(sock: socket.socket, address: str, port: int, activity: Activity) -> Stream:
    """Takes `sock` over. `address` is numeric, so nothing is resolved here."""
    try:
        stream = Stream(sock, activity)
        async with asyncio.timeout(10):
            await asyncio.get_running_loop().sock_connect(sock, (address, port))
    except BaseException:
        sock.close()
        raise
    return stream
