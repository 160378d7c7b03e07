"""Starting a command from the confined launcher."""

import contextlib
import errno
import fcntl
import os
import resource
import signal
import termios
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple, NoReturn

from jail.launcher import confine, wire
from jail.launcher.processes import TAG_LIMIT
from jail.linux import seccomp
from jail.plan.spec import Spec

_RESET_SIGNALS = tuple(map(int, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}))


class Order(NamedTuple):
    argv: list[bytes]
    env: dict[str, str]
    cwd: str
    timeout: float | None
    terminal: int | None  # Which standard descriptor is its controlling terminal.
    announce: bool  # Whether the caller waits to hear that it started.
    last: bool  # The jail is used for nothing after it.
    script: tuple[CodeType, tuple[Any, ...]] | None  # A module to run, and its `main`'s arguments.


class Spawner:
    """Make one before the launcher leaves the host's /proc."""

    def __init__(self, spec: Spec, stacked_filter: bytes | None) -> None:
        self._filter = stacked_filter
        few_files = (spec.limits.open_files or confine.ROOMY_OPEN_FILES) < confine.ROOMY_OPEN_FILES
        self._open_files = spec.limits.open_files if few_files else None
        ceiling = resource.getrlimit(TAG_LIMIT)[1]
        self.tag = 1 << 40 if ceiling == resource.RLIM_INFINITY else ceiling  # The latest issued.
        self._oom_score = os.open("/proc/self/oom_score_adj", os.O_RDWR)
        self._own_score = os.read(self._oom_score, 16)
        self._ignored = [n for n in _RESET_SIGNALS if signal.getsignal(n) == signal.SIG_IGN]

    def _bequeathing(self, start: Callable[[], int]) -> int:
        """Give the child a new tag, and put it ahead of the launcher for the OOM killer."""
        self.tag = max(0, self.tag - 1)
        resource.setrlimit(TAG_LIMIT, (self.tag, self.tag))
        os.write(self._oom_score, b"1000")
        try:
            return start()
        finally:
            os.write(self._oom_score, self._own_score)

    def spawn(self, order: Order, stdio: Sequence[int]) -> int:
        """Returns the command's pid, in the launcher's namespace. Raises OSError as execvp does."""
        if order.script:
            return self.fork(lambda: _run_script(order), stdio, None)
        failure = OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        for path in _candidates(order):
            try:
                return self._start(path, order, stdio)
            except (FileNotFoundError, PermissionError) as error:
                failure = error
        raise failure

    def _start(self, path: bytes, order: Order, stdio: Sequence[int]) -> int:
        if self._filter or self._open_files:
            return self.fork(lambda: os.execve(path, order.argv, order.env), stdio, order.terminal)
        actions: list[tuple[int | str, ...]] = []
        if order.terminal is not None:  # A session leader takes the first terminal that it opens.
            actions.append(
                (os.POSIX_SPAWN_OPEN, 0, os.ttyname(stdio[order.terminal]), os.O_RDWR, 0)
            )
        actions += ((os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(stdio))
        return self._bequeathing(
            lambda: os.posix_spawn(
                path,
                order.argv,
                order.env,
                file_actions=actions,
                setsid=True,
                setsigdef=self._ignored,
            )
        )

    def fork(self, work: Callable[[], object], stdio: Sequence[int], terminal: int | None) -> int:
        """The slower way, for what posix_spawn cannot arrange. `work` runs as a command would."""
        reader, writer = os.pipe()
        with open(reader, "rb", buffering=0) as report:
            try:
                pid = self._bequeathing(
                    lambda: os.fork() or self._be_child(work, stdio, terminal, writer)
                )
            finally:
                os.close(writer)
            if code := report.read(16):
                os.waitpid(pid, 0)
                raise OSError(int(code), os.strerror(int(code)))
        return pid

    def _be_child(
        self, work: Callable[[], object], stdio: Sequence[int], terminal: int | None, report: int
    ) -> NoReturn:
        try:
            os.setsid()
            for number, fd in enumerate(stdio):
                os.dup2(fd, number)
            if terminal is not None:
                fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
            for number in self._ignored:
                signal.signal(number, signal.SIG_DFL)
            if self._open_files:  # Ours would close at exec, but the limit must leave it room.
                wire.close_others([report])
                confine.lower(resource.RLIMIT_NOFILE, self._open_files)
            if self._filter:
                seccomp.load(self._filter)
            work()
        except OSError as error:
            os.write(report, b"%d" % (error.errno or errno.EINVAL))
        finally:
            os._exit(126)


def _candidates(order: Order) -> Iterator[bytes]:
    name = order.argv[0]
    if b"/" in name:
        yield name
        return
    for directory in os.fsencode(order.env.get("PATH", "")).split(b":"):
        if os.access(path := (directory or b".") + b"/" + name, os.X_OK):
            yield path


def _run_script(order: Order) -> None:
    """Do what exec would to descriptors and variables, so that a probe sees what a command sees."""
    assert order.script is not None
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if not os.get_inheritable(fd):
                os.close(fd)
    os.environ.update(order.env)
    try:
        exec(order.script[0], module := dict[str, Any](__name__="probes"))
        module["main"](*order.script[1])
    finally:
        os._exit(1)
