"""Starting bubblewrap, and saying why it would not start."""

import os
import re
import select
import signal
import socket
import time

from jail.errors import SetupError
from jail.launcher import diagnosis
from jail.plan.spec import Spec

PATIENCE = 15.0
_OPTIONAL_FLAGS = ("--disable-userns",)
_flags: dict[tuple[str, int], tuple[str, ...]] = {}


def optional_flags(program: str) -> tuple[str, ...]:
    """The newer flags that this bubblewrap lists in its help. Asked once for each binary."""
    key = (program, os.stat(program).st_ctime_ns)
    if key not in _flags:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                pid = _spawn([program, "--help"], theirs.fileno(), theirs.fileno())
            try:
                text = _read(ours.fileno(), b"\0", time.monotonic() + PATIENCE)
            finally:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        _flags[key] = tuple(flag for flag in _OPTIONAL_FLAGS if flag.encode() in text)
    return _flags[key]


def _spawn(argv: list[str], standard: int, third: int) -> int:
    actions = [(os.POSIX_SPAWN_DUP2, standard, fd) for fd in (0, 1, 2)]
    return os.posix_spawn(
        argv[0], argv, {}, file_actions=[*actions, (os.POSIX_SPAWN_DUP2, third, 3)]
    )


def _read(fd: int, until: bytes, deadline: float) -> bytes:
    """Read up to `until`, or to the end."""
    data, poll = b"", select.poll()
    poll.register(fd, select.POLLIN)
    while until not in data:
        if not poll.poll(max(0, deadline - time.monotonic()) * 1000):
            raise SetupError(diagnosis.HANG.format(PATIENCE))
        try:
            chunk = os.read(fd, 65536)
        except ConnectionResetError:
            break
        if not chunk:
            break
        data += chunk
    return data


class Bubblewrap:
    """A jail's namespaces, held open by a `cat` that reads the lifeline.

    The lifeline is a socket because a pipe could be reopened through /proc, and so kept alive.
    """

    def __init__(self, spec: Spec, flags: tuple[str, ...], labels: dict[str, str]) -> None:
        self._deadline = time.monotonic() + PATIENCE
        self.lifeline, far = socket.socketpair()
        self._info, info = os.pipe()
        named = [word for name, value in labels.items() for word in ("--setenv", name, value)]
        self.lifeline.send(b"\0")
        _spawn([*spec.bwrap, *flags, *named, "--info-fd", "3", spec.holder], far.fileno(), info)
        far.close()
        os.close(info)

    def wait_until_ready(self) -> tuple[int, int]:
        """Returns the pid of the jail's init and a pidfd for it, once the holder has echoed."""
        match = re.search(rb'"child-pid": *(\d+)', _read(self._info, b"}", self._deadline))
        os.close(self._info)
        try:
            pidfd = os.pidfd_open(int(match[1])) if match else None
        except ProcessLookupError:
            pidfd = None
        said = _read(self.lifeline.fileno(), b"\0", self._deadline)
        if match is None or pidfd is None or not said.endswith(b"\0"):
            raise SetupError(diagnosis.explain(said.decode(errors="replace").strip()))
        return int(match[1]), pidfd
