"""Keeping a jail's overlay of the workspace fresh. overlayfs does not notice what the host does."""

import _socket  # `socket` is slow to import.
import array
import contextlib
import os

from jail.linux import mounts


class Overlay:
    """The launcher makes the handle, as only a mounter can, and sends it over `descriptor`."""

    def __init__(self, *, is_read_only: bool) -> None:
        self._is_read_only = is_read_only
        self._sockets = _socket.socketpair()
        self.descriptor = self._sockets[1].fileno()
        self._handle: int | None = None

    def take_handle(self) -> bool:
        """Call once the jail is built. False if it has no overlay."""
        fds, flags = array.array("i"), _socket.MSG_DONTWAIT | _socket.MSG_CMSG_CLOEXEC
        with contextlib.suppress(BlockingIOError):
            for _, _, data in self._sockets[0].recvmsg(1, _socket.CMSG_SPACE(4), flags)[1]:
                fds.frombytes(data)
        self.close()
        self._handle = fds[0] if fds else None
        return bool(fds)

    def refresh(self) -> None:
        if self._handle is not None:
            with contextlib.suppress(OSError):
                mounts.forget_names(self._handle, is_read_only=self._is_read_only)

    def close(self) -> None:
        for each in self._sockets:
            each.close()
        if (handle := self._handle) is not None:
            self._handle = None
            os.close(handle)
