"""Feeding this process's stdin to a command through a private pipe.

Even a pipe cannot be handed over as it is: through /proc/self/fd/0 the command could reopen it for
writing, and so supply the next lines of the caller's script. What the command leaves unread of a
file or pipe stays there for the next reader, as it would without a jail.
"""

import contextlib
import fcntl
import os
import select
import stat
import struct
import termios
import threading
import time
from collections.abc import Callable

from jail.cli.terminal import KEYBOARD, in_foreground
from jail.client.exchange import CHUNK
from jail.owner.owner import readable

_PAGE = 4096
_EXACT_UP_TO = 1 << 18  # A command that has read this much of a pipe is streaming it.


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:
            select.select([], [fd], [])


def copy(read: Callable[[], bytes], sink: int) -> None:
    with contextlib.suppress(OSError):
        while chunk := read():
            write_all(sink, chunk)


def is_null() -> bool:
    found = os.fstat(0)
    return stat.S_ISCHR(found.st_mode) and found.st_rdev == os.makedev(1, 3)


def _read() -> bytes:
    while True:
        readable(0, None)
        with KEYBOARD, contextlib.suppress(BlockingIOError):
            if in_foreground(0) and readable(0, 0):  # Reading a terminal from behind would stop us.
                return os.read(0, CHUNK)
        time.sleep(0.05)


class Feeder(threading.Thread):
    def __init__(self, reader: int, writer: int) -> None:
        super().__init__(daemon=True)
        self._reader, self._writer, self._mode = reader, writer, os.fstat(0).st_mode
        self._lock = threading.Lock()
        self._lent = 0  # Copied to the command, and not yet taken from stdin.

    def run(self) -> None:
        with contextlib.suppress(OSError):
            if stat.S_ISREG(self._mode):
                self._lend_file()
            elif not stat.S_ISFIFO(self._mode) or self._lend_pipe():
                copy(_read, self._writer)
        os.close(self._writer)

    def _lend_file(self) -> None:
        start = os.lseek(0, 0, os.SEEK_CUR)
        os.set_blocking(self._writer, False)
        while chunk := os.pread(0, CHUNK, start + self._lent):
            select.select([], [self._writer], [])
            with self._lock, contextlib.suppress(BlockingIOError):
                self._lent += os.write(self._writer, chunk)

    def _lend_pipe(self) -> bool:
        """Returns whether there is more. A pipe of one page is writable only when it is empty."""
        from jail.linux.pipes import tee

        fcntl.fcntl(self._writer, fcntl.F_SETPIPE_SZ, _PAGE)
        for _ in range(_EXACT_UP_TO // _PAGE):
            readable(0, None)
            with self._lock, contextlib.suppress(BlockingIOError):
                self._lent = tee(0, self._writer, _PAGE)
                if not self._lent:
                    return False
            select.select([], [self._writer], [])
            with self._lock:
                self._take(self._lent)
        fcntl.fcntl(self._writer, fcntl.F_SETPIPE_SZ, CHUNK)
        return True

    def _take(self, count: int) -> None:
        self._lent = 0
        if count > 0 and stat.S_ISREG(self._mode):
            os.lseek(0, count, os.SEEK_CUR)
        elif count > 0 and readable(0, 0):
            os.read(0, count)

    def settle(self) -> None:
        """Take from stdin just what the command read, and stop for good."""
        self._lock.acquire()
        (unread,) = struct.unpack("i", fcntl.ioctl(self._reader, termios.FIONREAD, bytes(4)))
        self._take(self._lent - unread)
