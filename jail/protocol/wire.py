"""Messages with descriptors between the caller, the fork server and a launcher.

Both ends are always ours. No jailed process holds one of these sockets, which is what makes
marshal safe here.
"""

import marshal
import os
import select
import socket
import struct
from collections.abc import Iterable, Sequence
from typing import Any

_INLINE = 60_000
_ROOM = socket.CMSG_SPACE(253 * 4)
# Plain ints: arithmetic on the socket module's enums costs more than the system call.
_NOSIGNAL, _CLOEXEC, _CTRUNC, DONTWAIT = map(
    int, (socket.MSG_NOSIGNAL, socket.MSG_CMSG_CLOEXEC, socket.MSG_CTRUNC, socket.MSG_DONTWAIT)
)


def _blocking(sock: socket.socket) -> socket.socket:
    if sock.gettimeout() is not None:  # The caller has used socket.setdefaulttimeout.
        sock.settimeout(None)
    return sock


def pair() -> tuple[socket.socket, socket.socket]:
    near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    return _blocking(near), _blocking(far)


def adopt(fd: int) -> socket.socket:
    return _blocking(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, fd))


def send(sock: socket.socket, message: Any, fds: Sequence[int] = (), flags: int = 0) -> None:
    """Send one message, atomically, so threads and forked workers can share a socket."""
    data = marshal.dumps(message)
    if len(data) > _INLINE:
        with open(os.memfd_create("jail-message"), "wb") as overflow:
            overflow.write(data)
            overflow.flush()
            send(sock, None, [*fds, overflow.fileno()], flags)
        return
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))]
    sock.sendmsg([data], rights if fds else [], flags | _NOSIGNAL)


def offer(sock: socket.socket, message: Any, fds: Sequence[int] = ()) -> None:
    """Send to a peer that may have gone, or stopped reading."""
    try:
        send(sock, message, fds, DONTWAIT)
    except OSError:
        return


def receive(sock: socket.socket, flags: int = 0) -> tuple[Any, list[int]]:
    """The next message and its descriptors. The message is None once the peer has closed."""
    try:
        data, extra, got, _ = sock.recvmsg(_INLINE, _ROOM, flags | _CLOEXEC)
    except ConnectionResetError:  # The peer left ours unread. Its own are still queued.
        return receive(sock, flags)
    fds = [fd for _, _, rights in extra for (fd,) in struct.iter_unpack("i", rights)]
    if got & _CTRUNC:
        close_all(fds)
        raise OSError(24, os.strerror(24))
    message = marshal.loads(data) if data else None
    if data and message is None:
        with open(fds.pop(), "rb") as overflow:
            overflow.seek(0)
            message = marshal.loads(overflow.read())
    return message, fds


def readable(fd: int, timeout: float | None) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(None if timeout is None else min(max(timeout, 0), 10**6) * 1000))


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)


def close_others(keep: Iterable[int]) -> None:
    """Close every descriptor above 2 but these."""
    first = 3
    for fd in sorted(fd for fd in keep if fd >= first):
        if first < fd:
            os.closerange(first, fd)
        first = fd + 1
    os.closerange(first, 2**31 - 1)
