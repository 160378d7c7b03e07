"""The owner's end of one jail's launcher."""

import contextlib
import fcntl
import os
import signal
from collections.abc import Callable, Sequence

from jail import interrupts
from jail.errors import NotRunningError, SetupError, host_failures
from jail.linux import locks
from jail.linux.calls import memfd_create, pidfd_open, pidfd_send_signal
from jail.linux.descriptors import closing, milliseconds, poller, readable
from jail.linux.opener import Opener
from jail.owner import forkserver
from jail.protocol import launcher as messages
from jail.protocol.channel import Channel
from jail.protocol.launcher import JailEnded, Launch, PathMoved, Ready
from jail.protocol.message import Message, encode
from jail.protocol.spec import Supplied

_TIME_TO_START, _TIME_TO_END = 60.0, 10.0
_CLOSED = JailEnded("it was closed")


def _ask_server(request: Message, fds: Sequence[int]) -> Channel:
    """If the fork server has just died, the channel closes unanswered."""
    with Channel.adopt(forkserver.connect()) as server:
        try:
            return server.ask(request, fds)
        except ConnectionError:
            near, far = Channel.pair()
            far.close()
            return near


def launch(
    request: Launch, fds: Sequence[int], meanwhile: Callable[[], None]
) -> "Launcher | PathMoved | None":
    """None if the launcher died without a word."""
    with closing(pidfd_open(os.getpid())) as owner:
        control = _ask_server(request, [owner, *fds])
    try:
        meanwhile()
        if not interrupts.wait(poller(control), _TIME_TO_START):
            raise SetupError(f"the launcher did not answer in {_TIME_TO_START:.0f} s")
        answer, given = control.receive()
    except BaseException:
        control.close()
        raise
    if isinstance(answer, Ready):
        return Launcher(request, answer, _Descriptors(control, given[0]), given[1:])
    control.close()
    if isinstance(answer, messages.LaunchFailed):
        raise SetupError(answer.reason)
    if isinstance(answer, JailEnded) and answer.out_of_memory:
        raise SetupError("the memory limit is too low to build the jail; raise it with --memory")
    return answer if isinstance(answer, PathMoved) else None


class _Descriptors:
    """Closed with the last reference, so that no thread uses a number that another has closed."""

    def __init__(self, control: Channel, init: int) -> None:
        self.control = control
        self.init = init  # A pidfd of the jail's first process, which dies only after every other.
        self.uses: int | None = None  # A file to lock: see `Launcher.begin_use`.
        self._close = os.close  # `os` may be gone at exit.

    def __del__(self) -> None:
        self.control.close()
        self._close(self.init)
        if self.uses is not None:
            self._close(self.uses)


class Launcher:
    def __init__(
        self, launch: Launch, ready: Ready, descriptors: _Descriptors, sockets: list[int]
    ) -> None:
        self.enforced, self.init_pid, self.pid = ready.enforced, ready.init, ready.launcher
        self.sockets = dict(zip(ready.sockets, sockets, strict=True))  # Each part takes its own.
        self._id, self.supplied = launch.id, Supplied(*launch.supplied)
        self.warnings = ready.warnings
        self.is_vacated = False  # The jail's last command has ended and left no process behind.
        self._descriptors: _Descriptors | None = descriptors
        self._cause: JailEnded | None = None
        self._opener = Opener()

    @property
    def alive(self) -> bool:
        held = self._descriptors
        return held is not None and self._cause is None and not readable(held.init, 0)

    def fileno(self) -> int:
        """Readable once the jail has ended. Good until `close`."""
        assert self._descriptors is not None
        return self._descriptors.init

    def why_ended(self) -> JailEnded:
        """Call once the jail is known to be ending."""
        held = self._descriptors
        if self._cause is None and held and held.control.readable(_TIME_TO_END):
            said, _ = held.control.receive(peek=True)  # Other threads want it too.
            if self._cause is None and isinstance(said, JailEnded):
                self._cause = said
        return self._cause or JailEnded("its launcher and its fork server died")

    def ended_error(self) -> SetupError:
        return NotRunningError(f"the jail has ended: {self.why_ended().cause}")

    def ask(self, request: Message, fds: Sequence[int] = ()) -> Channel:
        if (held := self._descriptors) and not self._cause:
            with contextlib.suppress(ConnectionError):
                return held.control.ask(request, fds)
        del held  # Or whoever keeps the error would keep the descriptors, in its traceback.
        raise self.ended_error()

    def ask_helper(self, helper: str, request: Message) -> Channel:
        """Send one of the fork server's helpers a request about this jail."""
        assert self._descriptors is not None
        wrapped = messages.ToHelper(helper, encode(request), self._id, self.init_pid)
        return _ask_server(wrapped, [self._descriptors.init])

    def offer(self, request: Message, fds: Sequence[int]) -> None:
        if held := self._descriptors:
            held.control.offer(request, fds)

    def call(self, request: Message) -> tuple[Message, list[int]]:
        """The launcher's answer, and what it opened in the jail. A failure is an OSError."""
        with host_failures("reach the jail"), self.ask(request) as channel:
            answer, fds = channel.receive()
        if answer is None:
            raise self.ended_error()
        if isinstance(answer, messages.CallFailed):
            raise OSError(answer.errno, os.strerror(answer.errno))
        return answer, fds

    def kill(self, cause: JailEnded = _CLOSED) -> None:
        """Kill everything in the jail, without waiting."""
        if held := self._descriptors:
            if self.alive:
                self._cause = cause
            with contextlib.suppress(OSError):
                pidfd_send_signal(held.init, signal.SIGKILL)

    def end(self) -> None:
        """On return every command is gone. A forked worker leaves the jail to its parent."""
        if (held := self._descriptors) and self._opener.is_this_process:
            self.kill()
            held.control.hang_up()
            if not self.is_vacated:
                readable(held.init, _TIME_TO_END)

    @property
    def is_empty(self) -> bool:
        """Whether the jail has no process but bubblewrap's two."""
        if self.is_vacated or not self.alive:
            return True
        with contextlib.suppress(OSError):
            return sum(map(str.isdigit, os.listdir(f"/proc/{self.init_pid}/root/proc"))) <= 2
        return False

    def track_uses(self) -> None:
        """Call before the jail's first use, or `is_idle` knows of none."""
        assert self._descriptors is not None
        self._descriptors.uses = memfd_create("jail-uses")

    def _uses(self) -> locks.Lock | None:
        """A lock, rather than a count, so that the uses of forked workers show too."""
        held = self._descriptors
        return locks.Lock(f"/proc/self/fd/{held.uses}") if held and held.uses is not None else None

    def begin_use(self) -> contextlib.ExitStack:
        """Close it once a command has its process, or a file method has ended."""
        use = contextlib.ExitStack()
        with host_failures("reach the jail"):
            if lock := self._uses():
                use.enter_context(lock.wait(fcntl.LOCK_SH))
        return use

    @property
    def is_idle(self) -> bool:
        """Whether it is empty, and no use has begun that has yet to reach it."""
        with contextlib.suppress(OSError), self._uses() or contextlib.nullcontext() as lock:
            return (lock is None or lock.take()) and self.is_empty
        return False

    def close(self, *, wait: bool) -> None:
        """Call after `end`. With `wait`, bubblewrap, the launcher and the cgroup are gone too."""
        if (held := self._descriptors) and self._opener.is_this_process:
            if wait:  # The fork server closes its end last of all.
                poller(held.control, events=0).poll(milliseconds(_TIME_TO_END))
            self._cause = self.why_ended()
        self._cause, self._descriptors = self._cause or _CLOSED, None
