"""Starting bubblewrap. The launcher does the waiting."""

import contextlib
import os
import signal
import socket
import time

from jail.launcher.setup.bubblewrap import PATIENCE, Progress, read_until
from jail.linux import privileges
from jail.linux.proc import Ids
from jail.protocol.spec import Spec

_OPTIONAL_FLAGS = ("--disable-userns",)
# `--args` gets this harmless option in two parts. If the fork server dies between them, bubblewrap
# gives up on the first, and makes no child that nobody would clear up.
_OPTION, _ITS_VALUE = b"--chdir\0", b"/\0"
_flags: dict[tuple[str, int], tuple[str, ...]] = {}


def optional_flags(program: str) -> tuple[str, ...]:
    """The newer flags that this bubblewrap lists in its help. Asked once for each binary."""
    key = (program, os.stat(program).st_ctime_ns)
    if key not in _flags:
        listed = _help(program)
        _flags[key] = tuple(flag for flag in _OPTIONAL_FLAGS if flag.encode() in listed)
    return _flags[key]


def _help(program: str) -> bytes:
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            pid = _spawn([program, "--help"], [theirs.fileno()] * 3, None)
        try:
            return read_until(ours.fileno(), b"\0", time.monotonic() + PATIENCE)
        finally:
            os.killpg(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _spawn(argv: list[str], fds: list[int], account: Ids | None) -> int:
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


class Bubblewrap:
    """A jail's namespaces, held open by a `cat` that reads the lifeline.

    The fork server starts it and then forks the launcher, which does all of the waiting: the two
    get ready side by side. The lifeline is a socket because a pipe could be reopened through
    /proc, and so kept alive.
    """

    def __init__(self, spec: Spec, labels: dict[str, str]) -> None:
        # With other users the launcher maps the ids, and itself does what --disable-userns would.
        flags = ("--userns-block-fd", "6") if spec.id_maps else optional_flags(spec.bwrap[0])
        named = [word for name, value in labels.items() for word in ("--setenv", name, value)]
        argv = [*spec.bwrap, *flags, *named, "--info-fd", "3", "--args", "5", spec.holder]
        self._lifeline, far_line = socket.socketpair()
        self._info, far_info = socket.socketpair()
        self._args_socket, far_args = socket.socketpair()
        self._mapped, far_mapped = socket.socketpair()
        with far_line, far_info, far_args, far_mapped:
            self._lifeline.send(b"\0")
            self._args_socket.send(_OPTION)
            # It gets our end of `info` too. Else our death would kill it with SIGPIPE, just when
            # its child is waiting for a go-ahead that would then never come.
            fds = [*[far_line.fileno()] * 3, far_info.fileno(), self._info.fileno()]
            fds += [far_args.fileno(), far_mapped.fileno()] if spec.id_maps else [far_args.fileno()]
            self.pid = _spawn(argv, fds, spec.account)
        self.progress = Progress(self.pid, self._lifeline, self._info, self._mapped)

    def descriptors(self) -> list[int]:
        return [self._lifeline.fileno(), self._info.fileno(), self._mapped.fileno()]

    def proceed(self) -> None:
        """Call once there is a launcher. Until then bubblewrap waits for the end of `--args`."""
        with contextlib.suppress(ConnectionError):  # It has failed, as the launcher will report.
            self._args_socket.send(_ITS_VALUE)
        self._args_socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        for end in (self._lifeline, self._info, self._args_socket, self._mapped):
            end.close()
