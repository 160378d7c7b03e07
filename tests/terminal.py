"""A real pty with an interactive bash on it, standing in for the user's terminal."""

import contextlib
import fcntl
import os
import re
import select
import shlex
import struct
import subprocess
import termios
import time

from support import JAIL

COMMAND = shlex.join(JAIL)


class Terminal:
    def __init__(self):
        self.master, self.slave = os.openpty()
        self.resize(24, 80)
        self.seen = b""
        self.is_answering = True  # To the queries that every terminal answers.
        self.shell = subprocess.Popen(
            ["setsid", "--ctty", "bash", "--norc", "--noediting", "-i"],
            stdin=self.slave,
            stdout=self.slave,
            stderr=self.slave,
            env=os.environ
            | {"PS1": "outer> ", "TERM": "xterm", "SHELL": "/bin/bash", "HISTFILE": ""},
        )
        self.expect("outer> ")

    def type(self, keys):
        os.write(self.master, keys.encode())

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def expect(self, pattern, pause=0, patience=30):
        """Returns everything up to and including the next match. `pause` makes a slow terminal."""
        deadline = time.monotonic() + patience
        while not (match := re.search(pattern.encode(), self.seen)):
            assert time.monotonic() < deadline, (pattern, self.seen)
            if select.select([self.master], [], [], 0.1)[0]:
                self.seen += (output := os.read(self.master, 65536))
                for query in re.findall(rb"\x1b\[(c|6n)", output) if self.is_answering else ():
                    self.type("\x1b[?62c" if query == b"c" else "\x1b[1;1R")
                time.sleep(pause)
        before, self.seen = self.seen[: match.end()], self.seen[match.end() :]
        return before.decode(errors="replace")

    def close(self):
        os.close(self.master)
        os.close(self.slave)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.shell.wait(5)
        self.shell.kill()
