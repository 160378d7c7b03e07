"""Loading a compiled filter and answering its notifications: see seccomp_unotify(2)."""

import contextlib
import errno
import fcntl
import struct
from typing import NamedTuple

from jail.linux import kernel
from jail.linux.libc import address_of, syscall

NEW_LISTENER = 1 << 3
ALLOW_ALL = struct.pack("HBBI", 0x06, 0, 0, 0x7FFF0000)

_SET_MODE_FILTER = 1
_WAIT_KILLABLE_RECV = 1 << 5
_SPEC_ALLOW = 1 << 2  # Before Linux 5.16 a filter otherwise slows every process under it.
_NOTIF_RECV, _NOTIF_SEND, _NOTIF_SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_NOTIF_ID_VALID, _NOTIF_ADDFD = 0x40082102, 0x40182103
_ADDFD_FLAG_SEND = 2
_NOTIF = struct.Struct("QIIiIQ6Q")
_CONTINUE = 1


class Notification(NamedTuple):
    id: int
    pid: int
    number: int
    arguments: tuple[int, ...]


def load(program: bytes, flags: int = 0) -> int:
    """Install a filter. With NEW_LISTENER, return the descriptor that receives notifications."""
    fprog = struct.pack("HP", len(program) // 8, address_of(program))
    return syscall("seccomp", _SET_MODE_FILTER, flags | _SPEC_ALLOW, fprog)


def listen(program: bytes) -> int:
    """Load a filter with a listener. A signal does not restart a call that is being answered."""
    try:
        return load(program, NEW_LISTENER | _WAIT_KILLABLE_RECV)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    return load(program, NEW_LISTENER)  # Before Linux 5.19.


def outlasts_a_stop() -> bool:
    """Whether a call that waits for its answer is left to wait when its process is stopped."""
    return kernel.is_at_least(5, 19)


def receive(listener: int) -> Notification | None:
    """The next notification, or None if its process was interrupted meanwhile."""
    buffer = bytearray(_NOTIF.size)
    try:
        fcntl.ioctl(listener, _NOTIF_RECV, buffer)
    except FileNotFoundError:
        return None
    cookie, pid, _, number, _, _, *arguments = _NOTIF.unpack(buffer)
    return Notification(cookie, pid, number, tuple(arguments))


def answer(listener: int, call: Notification, *, proceed: bool) -> None:
    error, flags = (0, _CONTINUE) if proceed else (-errno.EPERM, 0)
    with contextlib.suppress(FileNotFoundError):  # Its process was interrupted meanwhile.
        fcntl.ioctl(listener, _NOTIF_SEND, struct.pack("QqiI", call.id, 0, error, flags))


def finish(listener: int, call: Notification, code: int) -> None:
    """End a call that another process has made in its place, with an errno or 0."""
    with contextlib.suppress(FileNotFoundError):
        fcntl.ioctl(listener, _NOTIF_SEND, struct.pack("QqiI", call.id, 0, -code, 0))


def finish_with_descriptor(listener: int, call: Notification, fd: int, flags: int) -> None:
    """End an open with a copy of `fd` as its result (Linux 5.14). `flags` is O_CLOEXEC or 0."""
    request = struct.pack("QIIII", call.id, _ADDFD_FLAG_SEND, fd, 0, flags)
    fcntl.ioctl(listener, _NOTIF_ADDFD, bytearray(request))


def is_waiting(listener: int, call: Notification) -> bool:
    try:
        fcntl.ioctl(listener, _NOTIF_ID_VALID, struct.pack("Q", call.id))
    except FileNotFoundError:
        return False
    return True


def wake_in_place(listener: int) -> None:
    """Have the answer given on the asker's own CPU, which spares two wake-ups (Linux 6.6)."""
    with contextlib.suppress(OSError):
        fcntl.ioctl(listener, _NOTIF_SET_FLAGS, 1)
