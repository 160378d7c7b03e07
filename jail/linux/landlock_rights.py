"""What a Landlock rule allows. Apart from landlock.py, so that planning does not load ctypes."""

import enum
from typing import NamedTuple


class Right(enum.Flag):
    """Groups of the kernel's LANDLOCK_ACCESS_FS_* rights."""

    NONE = 0
    LIST = enum.auto()
    READ = enum.auto()
    WRITE = enum.auto()
    DEVICE = enum.auto()
    EXECUTE = enum.auto()
    CONNECT = enum.auto()  # To a Unix socket.


class PathRule(NamedTuple):
    """`rights` hold at `path` and everywhere beneath it."""

    path: str
    rights: Right
