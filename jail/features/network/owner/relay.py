"""Joining two streams, so that each peer sees the other's data and how it ended."""

import asyncio
import contextlib
import fcntl
import functools
import os
import select
import socket
import sys
import termios
import threading
import time
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import Any

import h11

from jail.features.network.owner import capacity
from jail.features.network.owner.streams import Stream, together
from jail.linux.descriptors import close_all, poller
from jail.threads import in_thread

Copy = Coroutine[Any, Any, None]

_BULK = 1 << 20
_MOST_PIPES = 16  # Each is a thread, four descriptors and 1 MiB of the kernel's memory.
_TCP_CLOSE = 7
_pipes_in_use = 0


async def join(
    near: Stream, far: Stream, *, outbound: Copy | None = None, inbound: Copy | None = None
) -> None:
    """Copy both ways until both have ended. `outbound` and `inbound` replace the plain copies."""
    outbound_ended, inbound_ended = asyncio.Event(), asyncio.Event()
    outbound, inbound = outbound or pump(near, far), inbound or pump(far, near)
    # Closed by hand, since Python warns of a copy that is cancelled before it has begun.
    with contextlib.closing(outbound), contextlib.closing(inbound), reset_if_cancelled(near, far):
        async with reset_on_error(near, far):
            await together(
                _one_way(outbound, near, far, outbound_ended, inbound_ended),
                _one_way(inbound, far, near, inbound_ended, outbound_ended),
            )


async def _one_way(
    copy: Copy, source: Stream, sink: Stream, ended: asyncio.Event, reverse_ended: asyncio.Event
) -> None:
    try:
        await copy
    except OSError:
        ended.set()
        if sink.tcp.write_failed:  # What it sent before it went away is still to be delivered.
            await _discarding(source, reverse_ended.wait())
        raise
    ended.set()


@contextlib.contextmanager
def reset_if_cancelled(*streams: Stream) -> Iterator[None]:
    """When the jail closes or the connection idles out, unfinished data must not look whole."""
    try:
        yield
    except asyncio.CancelledError:
        for stream in streams:
            if not (stream.finished or stream.tcp.finished):
                stream.reset_on_close()
        raise


@contextlib.asynccontextmanager
async def reset_on_error(*streams: Stream) -> AsyncIterator[None]:
    """After a failure, each peer gets what was already written to it, and then a reset."""
    try:
        yield
    except (OSError, h11.ProtocolError):
        for stream in streams:
            stream.reset_on_close()
        for stream in streams:
            if _has_unsent(stream):
                await _discarding(stream, _until_sent(stream))
        raise


def _has_unsent(stream: Stream) -> bool:
    if stream.sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == _TCP_CLOSE:
        return False
    return int.from_bytes(fcntl.ioctl(stream.sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder) > 0


async def _until_sent(stream: Stream) -> None:
    """A reset drops the kernel's send queue. The idle timeout bounds this wait."""
    pause = 0.001
    while _has_unsent(stream):
        await asyncio.sleep(pause)
        pause = min(2 * pause, 0.25)


async def _discarding(stream: Stream, wait: Coroutine[Any, Any, Any]) -> None:
    """Wait, and drop what the peer sends meanwhile: it may not read until its write is done."""

    async def discard() -> None:
        with contextlib.suppress(OSError):
            while await stream.tcp.read():
                continue
        await asyncio.Event().wait()

    await together(wait, discard(), until=asyncio.FIRST_COMPLETED)


async def pump(source: Stream, sink: Stream) -> None:
    """Copy to the end. A bulk transfer between plain sockets moves into the kernel."""
    moved, plain = 0, type(source) is type(sink) is Stream
    while data := await source.read():
        await sink.write(data)
        moved += len(data)
        if plain and moved > _BULK and not source.pending and _may_splice():
            await _splice(source, sink)
            break
    await sink.finish_like(source)


def _may_splice() -> bool:
    """Bulk transfers get at most a sixteenth of the process's descriptors."""
    return _pipes_in_use < min(_MOST_PIPES, capacity.descriptor_limit() // 64)


async def _splice(source: Stream, sink: Stream) -> None:
    """Copy with splice(2) in a thread, so that bulk data does not occupy the shared loop."""
    global _pipes_in_use
    if sink.sock.getsockname()[0] in ("127.0.0.1", "::1"):
        with contextlib.suppress(OSError):  # Pacing, as BBR does it, only slows loopback down.
            sink.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    stop = threading.Event()
    with contextlib.ExitStack() as stack:
        reader, writer = os.pipe()
        stack.callback(close_all, (reader, writer))
        # The thread gets duplicates: the loop may close the originals before it sees `stop`.
        inlet, outlet = (stack.enter_context(s.sock.dup()).fileno() for s in (source, sink))
        owned = stack.pop_all()

    def work() -> None:
        with owned:
            with contextlib.suppress(PermissionError):
                fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _BULK)
            while held := _move(source, inlet, writer, _BULK, stop, writing=False):
                source.activity.at = time.monotonic()
                while held:
                    held -= _move(sink, reader, outlet, held, stop, writing=True)

    _pipes_in_use += 1
    try:
        await in_thread(work)
    finally:
        stop.set()
        _pipes_in_use -= 1


def _move(
    stream: Stream, source: int, sink: int, most: int, stop: threading.Event, *, writing: bool
) -> int:
    """Splice between a pipe and the socket of `stream`, which is the sink if `writing`."""
    splice = functools.partial(os.splice, source, sink, most, flags=os.SPLICE_F_NONBLOCK)
    while not stop.is_set():
        try:
            return stream.call(splice, writing=writing)
        except BlockingIOError:
            poll = poller(sink, events=select.POLLOUT) if writing else poller(source)
            poll.poll(50)
    raise ConnectionAbortedError
