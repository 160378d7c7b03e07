"""Feeding this process's stdin to a command through a private pipe.

Even a pipe cannot be handed over as it is: through /proc/self/fd/0 the command could reopen it for
writing, and so supply the next lines of the caller's script. What the command leaves unread of a
file or pipe stays there for the next reader, as it would without a jail.
"""

import _thread
import fcntl
import os
import select
import stat
import sys
import termios
import time

from jail.client.pipes import CHUNK
from jail.linux.descriptors import readable, write_all
from jail.terminal.keyboard import KEYBOARD, in_foreground

_PAGE = 4096
_EXACT_UP_TO = 1 << 18  # A command that has read this much of a pipe is streaming it.


def _read() -> bytes:
    while True:
        readable(0, None)
        with KEYBOARD:
            if in_foreground(0) and readable(0, 0):  # Reading a terminal from behind would stop us.
                try:
                    return os.read(0, CHUNK)
                except BlockingIOError:  # Another process has taken it.
                    continue
        time.sleep(0.05)


class Feeder:
    """`reader` is the command's stdin. A thread fills it."""

    def __init__(self) -> None:
        self.reader, self._writer = os.pipe()
        self._mode = os.fstat(0).st_mode
        self._lock = _thread.allocate_lock()
        self._peeked = 0  # Copied to the command, and not yet taken from stdin.
        _thread.start_new_thread(self._feed, ())

    def _feed(self) -> None:
        try:
            if stat.S_ISREG(self._mode):
                self._peek_file()
            elif not stat.S_ISFIFO(self._mode) or self._peek_pipe():
                while chunk := _read():
                    write_all(self._writer, chunk)
        except OSError:  # The command then sees the end of its input.
            return
        finally:
            os.close(self._writer)

    def _peek_file(self) -> None:
        start = os.lseek(0, 0, os.SEEK_CUR)
        os.set_blocking(self._writer, False)
        while chunk := os.pread(0, CHUNK, start + self._peeked):
            select.select([], [self._writer], [])
            with self._lock:
                try:
                    self._peeked += os.write(self._writer, chunk)
                except BlockingIOError:
                    continue

    def _peek_pipe(self) -> bool:
        """Returns whether there is more. A pipe of one page is writable only when it is empty."""
        fcntl.fcntl(self._writer, fcntl.F_SETPIPE_SZ, _PAGE)
        readable(0, None)
        if not _unread(0):  # It has ended, which is common, and spares us loading ctypes.
            return True
        from jail.linux.calls import tee

        for _ in range(_EXACT_UP_TO // _PAGE):
            readable(0, None)
            with self._lock:
                try:
                    self._peeked = tee(0, self._writer, _PAGE)
                except BlockingIOError:
                    continue
                if not self._peeked:
                    return False
            select.select([], [self._writer], [])
            with self._lock:
                self._take(self._peeked)
        fcntl.fcntl(self._writer, fcntl.F_SETPIPE_SZ, CHUNK)
        return True

    def _take(self, count: int) -> None:
        self._peeked = 0
        if count > 0 and stat.S_ISREG(self._mode):
            os.lseek(0, count, os.SEEK_CUR)
        elif count > 0 and readable(0, 0):
            os.read(0, count)

    def settle(self) -> None:
        """Take from stdin just what the command read, and stop for good."""
        self._lock.acquire()
        self._take(self._peeked - _unread(self.reader))


def _unread(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)
