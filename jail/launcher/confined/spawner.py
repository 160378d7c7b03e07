"""Starting a command from the confined launcher, which must never wait for a jailed process.

posix_spawn is the quick way, but it suspends the launcher until the child has executed, and any
process in the jail can stop the child first. So it is used only while the jail is empty.
"""

import contextlib
import errno
import fcntl
import os
import resource
import signal
import termios
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jail.launcher.confined import processes
from jail.linux import privileges, rlimits, seccomp
from jail.linux.descriptors import close_others
from jail.linux.proc import Ids
from jail.linux.spawn import SessionSpawner
from jail.protocol.launcher import Spawn
from jail.protocol.spec import Spec

_RESET_SIGNALS = tuple(map(int, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}))


def ignored_signals() -> list[int]:
    """A command would inherit these. The fork server looks once, for all of its launchers."""
    return [number for number in _RESET_SIGNALS if signal.getsignal(number) == signal.SIG_IGN]


class Child(NamedTuple):
    pid: int  # In the launcher's namespace.
    # A pipe that ends when the child has executed, or holds its errno. None if it already has.
    exec_report: int | None


class Spawner:
    """Make one before the launcher leaves the host's /proc."""

    def __init__(self, spec: Spec, stacked_filter: bytes | None, ignored: list[int]) -> None:
        self._filter, self._policy = stacked_filter, spec.syscalls
        self.file_size: int | None = None  # A lower limit, for the commands that start next.
        self._open_files = spec.limits.open_files if spec.limits.has_few_open_files else None
        ceiling = resource.getrlimit(rlimits.TAG)[1]
        self.tag = 1 << 40 if ceiling == resource.RLIM_INFINITY else ceiling  # The latest issued.
        self._oom_score = os.open("/proc/self/oom_score_adj", os.O_RDWR)
        self._own_score = os.read(self._oom_score, 16)
        self._ignored = ignored
        self._sessions = SessionSpawner(self._ignored)

    def _with_new_tag(self, start: Callable[[], int]) -> int:
        """Give the child a new tag, and put it ahead of the launcher for the OOM killer."""
        self.tag = max(0, self.tag - 1)
        resource.setrlimit(rlimits.TAG, (self.tag, self.tag))
        os.write(self._oom_score, b"1000")
        try:
            return start()
        finally:
            os.write(self._oom_score, self._own_score)

    def spawn(self, order: Spawn, stdio: Sequence[int]) -> Child:
        """Raises OSError as execvp does, unless the result has an `exec_report` to tell of that."""
        os.umask(order.umask)
        needs_steps = order.code or order.ids or self._filter or self._open_files or self.file_size
        if needs_steps or processes.pids():
            return self._fork(order, stdio)
        pid = _search_path(order, lambda path: self._posix_spawn(path, order, stdio))
        return Child(pid, None)

    def _posix_spawn(self, path: bytes, order: Spawn, stdio: Sequence[int]) -> int:
        terminal = None if order.terminal is None else os.ttyname(stdio[order.terminal])
        fds = dict(enumerate(stdio))
        return self._with_new_tag(
            lambda: self._sessions.spawn(path, order.argv, order.env, fds, terminal)
        )

    def _fork(self, order: Spawn, stdio: Sequence[int]) -> Child:
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            pid = self._with_new_tag(lambda: self._fork_child(order, stdio, writer))
        except OSError:
            os.close(reader)
            raise
        finally:
            os.close(writer)
        return Child(pid, reader)

    def _fork_child(self, order: Spawn, stdio: Sequence[int], report: int) -> int:
        if pid := os.fork():
            return pid
        try:
            os.setsid()
            for number, fd in enumerate(stdio):
                os.dup2(fd, number)
            if order.terminal is not None:
                fcntl.ioctl(order.terminal, termios.TIOCSCTTY, 0)
            for number in self._ignored:
                signal.signal(number, signal.SIG_DFL)
            if self._open_files:  # Ours would close at exec, but the limit must leave it room.
                close_others([report])
                rlimits.lower(resource.RLIMIT_NOFILE, self._open_files)
            rlimits.lower(resource.RLIMIT_FSIZE, self.file_size)
            if self._policy.root:
                privileges.keep_capabilities(privileges.of_root(may_set_id=self._policy.set_id))
            if order.ids:
                _become(order.ids)
            if self._filter:
                privileges.forbid_new_privileges()
                seccomp.load(self._filter)
            if order.code:
                names = {"__name__": "jailed", "ARGUMENT": order.code[1], "ENVIRONMENT": order.env}
                exec(order.code[0], names)
                os._exit(0)
            _search_path(order, lambda path: os.execve(path, order.argv, order.env))
        except OSError as error:
            os.write(report, b"%d" % (error.errno or errno.EINVAL))
        finally:
            os._exit(126)


def _become(ids: Ids) -> None:
    for standard in (0, 1, 2):  # Else it could not open /dev/stdout. /dev/null stays the host's.
        with contextlib.suppress(OSError):
            os.fchown(standard, ids[0], -1)
    privileges.become(*ids)


def _search_path(order: Spawn, start: Callable[[bytes], int]) -> int:
    failure = OSError(errno.ENOENT, os.strerror(errno.ENOENT))
    for path in _candidates(order):
        try:
            return start(path)
        except (FileNotFoundError, PermissionError) as error:
            failure = error
    raise failure


def _candidates(order: Spawn) -> Iterator[bytes]:
    name = order.argv[0]
    if b"/" in name:
        yield name
        return
    for directory in os.fsencode(order.env.get("PATH", "")).split(b":"):
        if os.access(path := (directory or b".") + b"/" + name, os.X_OK):
            yield path
