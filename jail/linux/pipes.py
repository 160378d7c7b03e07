"""See tee(2)."""

import os

from jail.linux.libc import syscall


def tee(source: int, sink: int, most: int) -> int:
    """Copy from one pipe to another without consuming. Never blocks; 0 is the end of input."""
    return syscall("tee", source, sink, most, os.SPLICE_F_NONBLOCK)
