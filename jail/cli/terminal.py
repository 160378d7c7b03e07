"""A pty of the jail's own, mirrored on the caller's terminal."""

import contextlib
import fcntl
import os
import signal
import termios
import threading
import time
import tty
from collections.abc import Iterator
from typing import Any, Self

from jail.runtime.session import Session, readable

_LFLAG, _OFLAG, _CC = 3, 1, 6


def in_foreground(fd: int) -> bool:
    try:
        return os.tcgetpgrp(fd) == os.getpgrp()
    except OSError:  # Not our controlling terminal, so job control does not apply.
        return True


class Terminal:
    """Keys are passed on only when both stdin and stdout are the terminal.

    Otherwise it serves for output alone, and the outer terminal's modes are left as they are.
    """

    def __init__(self, session: Session, outer: int) -> None:
        self._outer = outer
        self.master, self.slave = session.obtain("terminal")
        self.interactive = outer == 1 and os.isatty(0)
        self._saved: list[Any] | None = None
        self._keyboard = threading.Lock()
        modes = termios.tcgetattr(outer)
        if not self.interactive:
            modes[_OFLAG] &= ~termios.OPOST  # The outer terminal does that.
        termios.tcsetattr(self.slave, termios.TCSANOW, modes)
        self._resize()

    def __enter__(self) -> Self:
        signal.signal(signal.SIGWINCH, lambda *_: self._resize())
        signal.signal(signal.SIGCONT, lambda *_: self._take())
        self._take()
        return self

    def __exit__(self, *_: object) -> None:
        self._keyboard.acquire()  # For good: the next key is the outer shell's.
        for number in (signal.SIGWINCH, signal.SIGCONT):
            signal.signal(number, signal.SIG_DFL)
        self._give_back()
        if in_foreground(self._outer):
            # Output can ask a terminal a question, and the answer would arrive as typing.
            with contextlib.suppress(termios.error):
                termios.tcflush(self._outer, termios.TCIFLUSH)

    def _resize(self) -> None:
        with contextlib.suppress(OSError):
            size = fcntl.ioctl(self._outer, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self.master, termios.TIOCSWINSZ, size)

    def _take(self) -> None:
        self._resize()
        if self.interactive and in_foreground(0):
            self._saved = self._saved or termios.tcgetattr(0)
            tty.setraw(0, termios.TCSADRAIN)

    def _give_back(self) -> None:
        saved, self._saved = self._saved, None
        if saved:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSADRAIN, saved)

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Restore the outer terminal for a while. No key goes to the jail meanwhile."""
        with self._keyboard:
            self._give_back()
            try:
                yield
            finally:
                self._take()

    def read_keys(self) -> bytes:
        while readable(0, None):
            with self._keyboard:
                keys = os.read(0, 4096) if self._saved and readable(0, 0) else None
            if keys is None:
                time.sleep(0.02)
            elif self._suspends(keys):
                os.kill(os.getpid(), signal.SIGTSTP)
            else:
                return keys
        return b""

    def _suspends(self, keys: bytes) -> bool:
        """Ctrl-Z with no shell in the jail to catch it suspends `jail` itself, as outside.

        The kernel would discard it: the command leads its session, so its group is orphaned.
        """
        modes = termios.tcgetattr(self.master)
        if not modes[_LFLAG] & termios.ISIG or keys != modes[_CC][termios.VSUSP]:
            return False
        group = os.tcgetpgrp(self.master)
        if group <= 0 or os.getsid(group) != group:
            return False
        with open(f"/proc/{group}/status", "rb") as status:
            masks = [line.split()[1] for line in status if line.startswith((b"SigIgn", b"SigCgt"))]
        return not any(int(mask, 16) >> (signal.SIGTSTP - 1) & 1 for mask in masks)
