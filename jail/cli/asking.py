"""`--ask`: a question on the outer terminal, which the command can neither answer nor draw over."""

import os
import termios
import time

from jail.cli import keyboard, terminal
from jail.linux.descriptors import readable
from jail.policy.hosts import Destination

_PATIENCE = 120.0
# Back to plain text, whatever colours, character set or unfinished sequence the command left.
_PLAIN = "\x18\x1b\\\x1b[0m\x0f\x1b(B"


def ask(host: str, port: int) -> bool:
    """With nobody there, the answer is no at once."""
    try:
        with open("/dev/tty", "r+b", buffering=0) as tty:
            if not keyboard.in_foreground(tty.fileno()):
                return False
            with terminal.exclusively():
                return _question(tty.fileno(), Destination(host, port))
    except (OSError, termios.error):
        return False


def _question(fd: int, destination: Destination) -> bool:
    time.sleep(terminal.TIME_TO_ANSWER)
    termios.tcflush(fd, termios.TCIFLUSH)  # Neither typing ahead nor a terminal's report counts.
    os.write(fd, f"{_PLAIN}\r\njail: allow a connection to {destination}? [y/N] ".encode())
    deadline = time.monotonic() + _PATIENCE
    while not (keyboard.command_has_ended or readable(fd, 0.05) or time.monotonic() > deadline):
        continue
    return readable(fd, 0) and os.read(fd, 256).strip().lower() in (b"y", b"yes")
