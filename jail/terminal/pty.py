"""A pty of the jail's own, mirrored on the caller's terminal."""

import contextlib
import fcntl
import os
import signal
import struct
import termios
import threading
import time
import tty
from collections.abc import Iterator
from typing import Any

from jail.client.link import Link
from jail.linux import proc
from jail.linux.descriptors import readable, write_all
from jail.protocol.client import Describe, Description, NewTerminal
from jail.terminal import console
from jail.terminal.answers import Answers
from jail.terminal.held_alerts import HeldAlerts
from jail.terminal.keyboard import KEYBOARD, SCREEN, in_foreground
from jail.terminal.screen import Screen
from jail.terminal.sequences import Filter, Kind

_LFLAG, _OFLAG, _CC = 3, 1, 6
_TIME_TO_CATCH_UP = 1.0  # A command that never stops printing holds a question up this long.
_TIME_TO_SUSPEND = 5.0  # For a command that takes Ctrl-Z, to put its screen in order.
_TIME_TO_TIDY_UP = 0.15  # For the handlers of a command's children, such as a pager.
_TIME_TO_NOTICE_SIZE = 0.2

_open: list["Terminal"] = []


def _catch_up() -> None:
    """Return once what commands have written so far is on the screen."""
    deadline = time.monotonic() + _TIME_TO_CATCH_UP
    while any(readable(each.master, 0) for each in _open) and time.monotonic() < deadline:
        time.sleep(0.005)
    with SCREEN:
        pass


@contextlib.contextmanager
def exclusively() -> Iterator[None]:
    """Have the caller's terminal to ourselves, in its ordinary modes, after earlier output."""
    _catch_up()
    with KEYBOARD, SCREEN, _open[0].lent() if _open else contextlib.nullcontext():
        yield


class Terminal:
    """Keys are passed on only when both stdin and stdout are the terminal.

    Otherwise it serves for output alone, and the outer terminal's modes are left as they are.
    """

    def __init__(self, link: Link, outer: int) -> None:
        self._outer = outer
        self.master, self.slave = link.request(NewTerminal())[1]
        self.interactive = outer == 1 and os.isatty(0)
        self._saved: list[Any] | None = None
        self._filter, self._answers = Filter(self._admits), Answers()
        self._may_set_clipboard = link.ask(Describe(), Description).clipboard
        self._was_clipboard_refused = False
        self._suspend_key_at: float | None = None
        self._screen, self._alerts = Screen(), HeldAlerts(self._is_full_screen)
        modes = termios.tcgetattr(outer)
        if not self.interactive:
            modes[_OFLAG] &= ~termios.OPOST  # The outer terminal does that.
        termios.tcsetattr(self.slave, termios.TCSANOW, modes)
        signal.signal(signal.SIGWINCH, lambda *_: self._resize())
        signal.signal(signal.SIGCONT, lambda *_: self._take())
        self._take()
        _open.append(self)
        if os.isatty(2):
            console.hold_alert = self._alerts.hold

    def close(self) -> None:
        KEYBOARD.acquire()  # For good: the next key is the outer shell's.
        _open.remove(self)
        for number in (signal.SIGWINCH, signal.SIGCONT):
            signal.signal(number, signal.SIG_DFL)
        self._give_back()
        if summary := self._alerts.close(may_be_erased=self._screen.was_alternate):
            self._write(self._screen.back_to_ordinary() + "\r\n")
            for line in summary:
                console.say(line)
        if self._was_clipboard_refused:
            console.say(
                "the command was not allowed to set your clipboard; "
                "a profile allows that with terminal.clipboard = true"
            )

    def show(self, output: bytes) -> None:
        """Write what may pass of the command's output."""
        with SCREEN:
            allowed = self._filter.feed(output)
            had_reports = self._screen.switch_reports(on=False)
            self._screen.follow(allowed)
            if had_reports:  # One may be on its way, even if this output turns them off.
                self._answers.expect_reports()
            write_all(self._outer, allowed)

    def _admits(self, kind: Kind, sequence: str) -> bool:
        if kind == Kind.CLIPBOARD:
            self._was_clipboard_refused |= not self._may_set_clipboard
            return self._may_set_clipboard
        # Unless we read the keyboard, the answer would go to the user's shell.
        return self._saved is not None and self._answers.expect(sequence)

    def _is_full_screen(self) -> bool:
        """Some programs redraw the main screen in place. They take each key as it comes.

        So does a shell's line editor, but that leaves Ctrl-C to the terminal.
        """
        if self._screen.is_alternate:
            return True
        try:
            return not termios.tcgetattr(self.master)[_LFLAG] & (termios.ICANON | termios.ISIG)
        except termios.error:
            return False

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            write_all(self._outer, text.encode())

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """For a question. A full-screen program makes way for a blank page, and then redraws."""
        with self.released():
            if not self._is_full_screen():
                yield
                return
            self._write(self._screen.blank_page())
            try:
                yield
            finally:
                self._write(self._screen.back_from_page())
        self._provoke_redraw()

    def _provoke_redraw(self) -> None:
        """SIGWINCH alone is not enough: Node, for one, ignores it unless the size has changed."""
        with contextlib.suppress(OSError):
            size = fcntl.ioctl(self._outer, termios.TIOCGWINSZ, bytes(8))
            rows, columns, *pixels = struct.unpack("4H", size)
            narrower = struct.pack("4H", rows, columns - 1 if columns > 1 else 80, *pixels)
            fcntl.ioctl(self.master, termios.TIOCSWINSZ, narrower)
        restore = threading.Timer(_TIME_TO_NOTICE_SIZE, self._resize)
        restore.daemon = True
        restore.start()

    def _resize(self) -> None:
        with contextlib.suppress(OSError):
            size = fcntl.ioctl(self._outer, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self.master, termios.TIOCSWINSZ, size)

    def _take(self) -> None:
        self._resize()
        if self.interactive and in_foreground(0):
            self._saved = self._saved or termios.tcgetattr(0)
            tty.setraw(0, termios.TCSADRAIN)
            self._write(self._screen.switch_reports(on=True))

    def _give_back(self) -> bytes:
        """Returns what the terminal typed until it had answered the command's last query."""
        with SCREEN:  # From here on no query passes.
            saved, self._saved = self._saved, None
        unread = b""
        if saved:
            if reports_off := self._screen.switch_reports(on=False):
                self._write(reports_off)
                self._answers.expect_reports()
            with contextlib.suppress(OSError):
                unread = self._answers.collect(0, self._outer) if in_foreground(0) else b""
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSADRAIN, saved)
        return unread

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Restore the outer terminal for a while. No key goes to the jail meanwhile."""
        with KEYBOARD:
            if unread := self._give_back():
                with contextlib.suppress(OSError):  # The command waits for its answers.
                    os.write(self.master, unread)
            try:
                yield
            finally:
                self._take()

    def pass_keys(self) -> None:
        with contextlib.suppress(OSError, termios.error):
            while keys := self._read_keys():
                modes = termios.tcgetattr(self.master)
                is_ctrl_z = keys == modes[_CC][termios.VSUSP]
                would_stop = (
                    is_ctrl_z and modes[_LFLAG] & termios.ISIG and self._is_orphan_in_front()
                )
                if is_ctrl_z:
                    self._suspend_key_at = time.monotonic()
                write_all(self.master, keys)
                if would_stop:
                    time.sleep(_TIME_TO_TIDY_UP)
                    if self._suspend_key_at:  # Else a child's handler has suspended us already.
                        self.suspend()

    def _read_keys(self) -> bytes:
        while True:
            readable(0, None if self._saved else 0.1)
            with KEYBOARD:
                if not self._saved and in_foreground(0):  # `fg` sends a running job no SIGCONT.
                    self._take()
                if self._saved and readable(0, 0):
                    keys = os.read(0, 4096)
                    self._answers.notice(keys)
                    return keys
            time.sleep(0.02)

    def suspend(self) -> None:
        """The relay's handler does the rest, in the main thread."""
        _catch_up()
        os.kill(os.getpid(), signal.SIGTSTP)

    def took_ctrl_z(self) -> bool:
        """Whether the person has just asked for a suspension. It is true once for each key."""
        at, self._suspend_key_at = self._suspend_key_at, None
        return at is not None and time.monotonic() < at + _TIME_TO_SUSPEND

    def _is_orphan_in_front(self) -> bool:
        """Whether the command's own group is in front, so that the kernel discards its stop."""
        try:
            group = os.tcgetpgrp(self.master)
            if group <= 0 or os.getsid(group) != group:
                return False
            return signal.SIGTSTP not in proc.signals(group, b"SigIgn", b"SigCgt")
        except OSError:  # The group has lost its leader, so it is a shell's job.
            return False
