"""Byte streams over non-blocking sockets, with and without TLS, and joining two of them."""

import asyncio
import contextlib
import fcntl
import os
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from jail.threads import in_thread

T = TypeVar("T")

CHUNK = 1 << 16
_BULK = 1 << 20
_MOST_PIPES = 16  # Each is a thread, four descriptors and 1 MiB of the kernel's memory.
_pipes_in_use = 0


class Activity:
    """When any stream of one connection last moved."""

    def __init__(self) -> None:
        self.at = time.monotonic()


class Stream:
    def __init__(self, sock: socket.socket, activity: Activity) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock, self.activity, self.pending = sock, activity, b""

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
                return self.sock.recv(CHUNK)
            await self.ready()

    async def write(self, data: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self.sock, data)

    async def finish(self) -> None:
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_WR)

    def is_quiet(self) -> bool:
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
        self._plain, self._in, self._out = plain, ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._in, self._out, server_name is None, server_name)
        self._sending = asyncio.Lock()

    async def _flush(self) -> None:
        if self._out.pending:
            async with self._sending:
                await self._plain.write(self._out.read())

    async def _until_done(self, step: Callable[[], T]) -> T:
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                await self._flush()
                if data := await self._plain.read():
                    self._in.write(data)
                else:
                    self._in.write_eof()

    async def handshake(self) -> None:
        await self._until_done(self._tls.do_handshake)
        await self._flush()

    async def _receive(self) -> bytes:
        try:
            return await self._until_done(lambda: self._tls.read(CHUNK))
        except (ssl.SSLZeroReturnError, ssl.SSLEOFError):
            return b""

    async def write(self, data: bytes) -> None:
        self._tls.write(data)
        await self._flush()

    async def finish(self) -> None:
        with contextlib.suppress(ssl.SSLError):
            self._tls.unwrap()
        await self._flush()


async def pump(source: Stream, sink: Stream) -> None:
    """Copy to the end. A bulk transfer between plain sockets moves into the kernel."""
    moved, plain = 0, type(source) is type(sink) is Stream
    while data := await source.read():
        await sink.write(data)
        moved += len(data)
        if plain and moved > _BULK and not source.pending and _pipes_in_use < _MOST_PIPES:
            await _splice(source, sink)
            break
    await sink.finish()


async def _splice(source: Stream, sink: Stream) -> None:
    """In a thread, to spare the event loop that all jails share a turn for each piece."""
    global _pipes_in_use
    if sink.sock.getsockname()[0] in ("127.0.0.1", "::1"):
        with contextlib.suppress(OSError):  # Pacing, as BBR does it, only slows loopback down.
            sink.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    owned, stop = contextlib.ExitStack(), threading.Event()
    with contextlib.ExitStack() as undo:
        undo.push(owned)
        reader, writer = os.pipe()
        owned.callback(os.close, reader)
        owned.callback(os.close, writer)
        # Its own copies: ours may be closed, and their numbers reused, before it notices `stop`.
        inlet, outlet = (owned.enter_context(s.sock.dup()).fileno() for s in (source, sink))
        undo.pop_all()

    def work() -> None:
        with owned:
            with contextlib.suppress(PermissionError):
                fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _BULK)
            while held := _move(inlet, writer, _BULK, (inlet, select.POLLIN), stop):
                source.activity.at = time.monotonic()
                while held:
                    held -= _move(reader, outlet, held, (outlet, select.POLLOUT), stop)

    _pipes_in_use += 1
    try:
        await in_thread(work)
    finally:
        stop.set()
        _pipes_in_use -= 1


def _move(source: int, sink: int, most: int, slow: tuple[int, int], stop: threading.Event) -> int:
    while not stop.is_set():
        try:
            return os.splice(source, sink, most, flags=os.SPLICE_F_NONBLOCK)
        except BlockingIOError:
            poll = select.poll()
            poll.register(*slow)
            poll.poll(50)
    raise ConnectionAbortedError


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


async def join(one: Stream, other: Stream) -> None:
    await together(pump(one, other), pump(other, one))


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
