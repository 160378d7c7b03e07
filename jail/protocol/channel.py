"""A socket that carries messages and descriptors. Both ends are always jail's own processes."""

from __future__ import annotations

import _socket
import errno
import os
import sys

from jail.linux.descriptors import close_all, readable
from jail.protocol.message import Message, VersionMismatch, decode, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from typing import Self

_LONGEST_INLINE = 60_000
_IN_A_FILE = b"+"  # Stands for a longer message, which is in the last descriptor.
_ROOM_FOR_FDS = _socket.CMSG_SPACE(253 * 4)


def rights(fds: Sequence[int]) -> list[tuple[int, int, bytes]]:
    """The ancillary data that passes `fds`."""
    if not fds:
        return []
    packed = b"".join(fd.to_bytes(4, sys.byteorder) for fd in fds)
    return [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)]


def integers(ancillary: Iterable[tuple[int, int, bytes]], kind: int) -> list[int]:
    """The descriptors or credentials in ancillary data."""
    return [n for _, found, data in ancillary if found == kind for n in memoryview(data).cast("i")]


class Channel:
    def __init__(self, socket: _socket.socket) -> None:
        if socket.gettimeout() is not None:  # The caller has used socket.setdefaulttimeout.
            socket.settimeout(None)
        self.socket = socket

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        near, far = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        return cls(near), cls(far)

    @classmethod
    def adopt(cls, fd: int) -> Channel:
        return cls(_socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, fd))

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: Message, fds: Sequence[int] = (), flags: int = 0) -> None:
        """Each message is sent atomically, so threads and forked workers can share a channel."""
        data, flags = encode(message), flags | _socket.MSG_NOSIGNAL
        if len(data) <= _LONGEST_INLINE:
            self.socket.sendmsg([data], rights(fds), flags)
            return
        from jail.linux.calls import memfd_create

        with open(memfd_create("jail-message"), "wb") as file:
            file.write(data)
            file.flush()
            self.socket.sendmsg([_IN_A_FILE], rights([*fds, file.fileno()]), flags)

    def offer(self, message: Message, fds: Sequence[int] = ()) -> None:
        """Send to a peer that may have gone, or stopped reading. Never waits or fails."""
        try:
            self.send(message, fds, _socket.MSG_DONTWAIT)
        except OSError:
            return

    def ask(self, message: Message, fds: Sequence[int] = ()) -> Channel:
        """Send a request with a channel of its own. Returns our end, on which the answers come."""
        near, far = Channel.pair()
        try:
            self.send(message, [far.fileno(), *fds])
        except BaseException:
            near.close()
            raise
        finally:
            far.close()
        return near

    def receive(
        self,
        *,
        wait: bool = True,
        peek: bool = False,
        on_mismatch: Callable[[Exception, list[int]], None] | None = None,
    ) -> tuple[Message | None, list[int]]:
        """The next message, or None once the peer has closed.

        Without `wait`, raises BlockingIOError if there is none yet. A message of another version
        raises VersionMismatch, after `on_mismatch` has seen its descriptors.
        """
        flags = _socket.MSG_CMSG_CLOEXEC
        if not wait:
            flags |= _socket.MSG_DONTWAIT
        if peek:
            flags |= _socket.MSG_PEEK
        try:
            data, ancillary, got, _ = self.socket.recvmsg(_LONGEST_INLINE, _ROOM_FOR_FDS, flags)
        except ConnectionResetError:  # The peer left ours unread. Its own are still queued.
            return self.receive(wait=wait, peek=peek, on_mismatch=on_mismatch)
        fds = integers(ancillary, _socket.SCM_RIGHTS)
        try:
            if got & _socket.MSG_CTRUNC:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            if data == _IN_A_FILE:
                with open(fds.pop(), "rb") as file:
                    file.seek(0)
                    data = file.read()
            return decode(data) if data else None, fds
        except BaseException as error:
            if on_mismatch and fds and isinstance(error, VersionMismatch):
                on_mismatch(error, fds)
            close_all(fds)
            raise

    def readable(self, timeout: float | None) -> bool:
        return readable(self.fileno(), timeout)

    def hang_up(self) -> None:
        """Tell the peer that nothing more will come, even if a forked worker holds a copy."""
        try:
            self.socket.shutdown(_socket.SHUT_WR)
        except OSError:  # It is closed already.
            return

    def close(self) -> None:
        self.socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def reply(fd: int, answer: Message, fds: Sequence[int] = ()) -> None:
    """Offer the only answer on the channel that came with a request, and close that."""
    with Channel.adopt(fd) as channel:
        channel.offer(answer, fds)
