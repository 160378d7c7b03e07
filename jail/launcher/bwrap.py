"""Starting bubblewrap, and waiting for the namespaces that it makes."""

import contextlib
import os
import re
import select
import signal
import socket
import time

from jail.errors import SetupError
from jail.launcher import diagnosis
from jail.linux import privileges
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
                pid = _spawn([program, "--help"], [theirs.fileno()] * 3, None)
            try:
                text = _read(ours.fileno(), b"\0", time.monotonic() + PATIENCE)
            finally:
                os.killpg(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        _flags[key] = tuple(flag for flag in _OPTIONAL_FLAGS if flag.encode() in text)
    return _flags[key]


def _spawn(
    argv: list[str], fds: list[int], account: tuple[int, int, tuple[int, ...]] | None
) -> int:
    """In a process group of its own, which its init and holder then share."""
    moves = [(fd, number) for number, fd in enumerate(fds)]
    if account is None:
        actions = [(os.POSIX_SPAWN_DUP2, *move) for move in moves]
        return os.posix_spawn(argv[0], argv, {}, file_actions=actions, setpgroup=0)
    if (pid := os.fork()) == 0:
        try:
            os.setpgid(0, 0)
            for move in moves:
                os.dup2(*move)
            privileges.become(*account)
            os.execve(argv[0], argv, {})
        except OSError as error:
            os.write(2, str(error).encode())
        finally:
            os._exit(1)
    with contextlib.suppress(PermissionError):  # It has already executed.
        os.setpgid(pid, pid)  # From both sides, so that it holds whichever runs first.
    return pid


def _wait(fd: int, longest: float, deadline: float) -> bool:
    poll, left = select.poll(), deadline - time.monotonic()
    if left <= 0:
        raise SetupError(diagnosis.HANG.format(PATIENCE))
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(min(left, longest) * 1000))


def _read(fd: int, until: bytes, deadline: float) -> bytes:
    """Read up to `until`, or to the end."""
    data = b""
    while until not in data:
        if _wait(fd, PATIENCE, deadline):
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

    The fork server starts it and then forks the launcher, which does all of the waiting: the two
    get ready side by side. The lifeline is a socket because a pipe could be reopened through
    /proc, and so kept alive.
    """

    def __init__(self, spec: Spec, labels: dict[str, str]) -> None:
        flags = optional_flags(spec.bwrap[0])
        named = [word for name, value in labels.items() for word in ("--setenv", name, value)]
        argv = [*spec.bwrap, *flags, *named, "--info-fd", "3", spec.holder]
        self._deadline = time.monotonic() + PATIENCE
        self._lifeline, far_line = socket.socketpair()
        self._info, far_info = socket.socketpair()
        with far_line, far_info:
            self._lifeline.send(b"\0")
            # It gets our end of `info` too. Else our death would kill it with SIGPIPE, just when
            # its child is waiting for a go-ahead that would then never come.
            fds = [*[far_line.fileno()] * 3, far_info.fileno(), self._info.fileno()]
            self.pid, self._server = _spawn(argv, fds, spec.account), os.getpid()

    def descriptors(self) -> list[int]:
        return [self._lifeline.fileno(), self._info.fileno()]

    def let_go(self) -> None:
        self._lifeline.close()
        self._info.close()

    def wait_for_init(self) -> int:
        """The pid of the jail's init, as soon as its user namespace has ids."""
        with self._info:
            match = re.search(
                rb'"child-pid": *(\d+)', _read(self._info.fileno(), b"}", self._deadline)
            )
        if match is None:
            self.wait_until_ready()
            raise SetupError(diagnosis.explain("it did not name its child"))
        while not diagnosis.read(f"/proc/{int(match[1])}/gid_map"):
            if os.getppid() != self._server:  # Nobody else is left to end a half-built jail.
                os.killpg(self.pid, signal.SIGKILL)
            if _wait(self._lifeline.fileno(), 0.001, self._deadline):
                break
        return int(match[1])

    def wait_until_ready(self) -> None:
        """The holder's echo shows that set-up is over, and that init is still the same process."""
        said = _read(self._lifeline.fileno(), b"\0", self._deadline)
        if not said.endswith(b"\0"):
            raise SetupError(diagnosis.explain(said.decode(errors="replace").strip()))
