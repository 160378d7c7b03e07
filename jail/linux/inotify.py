"""Watching files and directories: see inotify(7)."""

import os
import struct
from typing import NamedTuple

from jail.linux.libc import syscall

MODIFY, ATTRIB, MOVED_FROM, MOVED_TO = 0x2, 0x4, 0x40, 0x80
CREATE, DELETE, DELETE_SELF = 0x100, 0x200, 0x400
Q_OVERFLOW, IGNORED, ISDIR = 0x4000, 0x8000, 0x40000000
ONLYDIR, DONT_FOLLOW, MASK_ADD = 0x1000000, 0x2000000, 0x20000000

_HEADER = struct.Struct("iIII")  # The watch, the mask, a cookie, and the length of the name.


class Event(NamedTuple):
    watch: int
    mask: int
    name: str  # Empty if the event is about the watched file itself.


def init() -> int:
    """A new instance, which never blocks. By default a user may have 128."""
    return syscall("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)


def add_watch(instance: int, path: str, mask: int) -> int:
    """Two paths to one inode give the same watch."""
    return syscall("inotify_add_watch", instance, os.fsencode(path), mask, about=path)


def rm_watch(instance: int, watch: int) -> None:
    syscall("inotify_rm_watch", instance, watch)


def read(instance: int) -> list[Event]:
    """One batch of the events that are waiting, which may be none."""
    try:
        data = os.read(instance, 1 << 16)
    except BlockingIOError:
        return []
    events, at = [], 0
    while at < len(data):
        watch, mask, _, length = _HEADER.unpack_from(data, at)
        at += _HEADER.size + length
        events.append(Event(watch, mask, os.fsdecode(data[at - length : at].rstrip(b"\0"))))
    return events
