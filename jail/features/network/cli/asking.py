"""`--ask`: a question on the outer terminal, which the command can neither answer nor draw over."""

import contextlib
import os
import termios
import time

from jail.linux.descriptors import readable
from jail.policy.hosts import Destination
from jail.policy.options import Approval
from jail.terminal import keyboard, pty, screen
from jail.text import printable

_PATIENCE = 120.0
_ANSWERS: dict[bytes, Approval] = {b"y": True, b"yes": True, b"a": "always", b"always": "always"}
_ABOUT_HOSTS: dict[bytes, Approval] = {b"d": "downloads", b"ad": "always downloads"}


def ask(host: str, port: int) -> Approval:
    choices = "a = always for this workspace"
    if port != 22:
        choices += ", d = downloads only, ad = both"
    question = f"allow a connection to {Destination(host, port)}? ({choices})"
    return (_ANSWERS | _ABOUT_HOSTS).get(_put(question), False)


def confirm(question: str) -> Approval:
    """About one request or signature."""
    return _ANSWERS.get(_put(f"{printable(question)} (a = always in this jail)"), False)


def has_person() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as tty:
        return keyboard.in_foreground(tty.fileno())
    return False


def _put(question: str) -> bytes:
    """With nobody there, the answer is empty at once."""
    with contextlib.suppress(OSError, termios.error), open("/dev/tty", "r+b", buffering=0) as tty:
        if keyboard.in_foreground(tty.fileno()):
            with pty.exclusively():
                return _answer(tty.fileno(), question)
    return b""


def _answer(fd: int, question: str) -> bytes:
    termios.tcflush(fd, termios.TCIFLUSH)  # Typing ahead does not count.
    os.write(fd, f"{screen.PLAIN}\r\njail: {question} [y/N] ".encode())
    deadline = time.monotonic() + _PATIENCE
    while not (keyboard.command_has_ended or readable(fd, 0.05) or time.monotonic() > deadline):
        continue
    return os.read(fd, 256).strip().lower() if readable(fd, 0) else b""
