"""`--ask`: a question on the outer terminal, which the command can neither answer nor draw over."""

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


def ask(host: str, port: int) -> Approval:
    destination = Destination(host, port)
    return _put(f"allow a connection to {destination}? (a = always for this workspace)")


def confirm(question: str) -> Approval:
    """About a use of the ssh agent."""
    return _put(f"{printable(question)} (a = always in this jail)")


def _put(question: str) -> Approval:
    """With nobody there, the answer is no at once."""
    try:
        with open("/dev/tty", "r+b", buffering=0) as tty:
            if not keyboard.in_foreground(tty.fileno()):
                return False
            with pty.exclusively():
                return _answer(tty.fileno(), question)
    except (OSError, termios.error):
        return False


def _answer(fd: int, question: str) -> Approval:
    termios.tcflush(fd, termios.TCIFLUSH)  # Typing ahead does not count.
    os.write(fd, f"{screen.PLAIN}\r\njail: {question} [y/N] ".encode())
    deadline = time.monotonic() + _PATIENCE
    while not (keyboard.command_has_ended or readable(fd, 0.05) or time.monotonic() > deadline):
        continue
    if not readable(fd, 0):
        return False
    return _ANSWERS.get(os.read(fd, 256).strip().lower(), False)
