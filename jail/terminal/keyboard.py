"""Who may use the caller's terminal: the command's streams share it with jail's questions."""

import _thread
import os

# Held to read from, and to write to, the caller's terminal on the command's behalf.
KEYBOARD, SCREEN = _thread.RLock(), _thread.RLock()
command_has_ended = False  # Then any question about it is moot.


def in_foreground(fd: int) -> bool:
    try:
        return os.tcgetpgrp(fd) == os.getpgrp()
    except OSError:  # Not our controlling terminal, so job control does not apply.
        return True
