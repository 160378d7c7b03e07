"""Loading a compiled filter and answering its notifications: see seccomp_unotify(2)."""

import contextlib
import errno
import fcntl
import struct
from typing import NamedTuple

from jail.linux.libc import address_of, syscall

NEW_LISTENER = 1 << 3
ALLOW_ALL = struct.pack("HBBI", 0x06, 0, 0, 0x7FFF0000)

_SET_MODE_FILTER = 1
_SPEC_ALLOW = 1 << 2  # Before Linux 5.16 a filter otherwise slows every process under it.
_NOTIF_RECV, _NOTIF_SEND, _NOTIF_SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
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
    try:
        fcntl.ioctl(listener, _NOTIF_SEND, struct.pack("QqiI", call.id, 0, error, flags))
    except FileNotFoundError:  # Its process was interrupted meanwhile.
        return


def wake_in_place(listener: int) -> None:
    """Have the answer given on the asker's own CPU, which spares two wake-ups (Linux 6.6)."""
    with contextlib.suppress(OSError):
        fcntl.ioctl(listener, _NOTIF_SET_FLAGS, 1)
