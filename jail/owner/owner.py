"""One open jail, as the caller holds it: a socket to its launcher."""

import contextlib
import os
import signal
import socket
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jail.errors import SetupError
from jail.owner import forkserver, planner
from jail.owner.audit import Trail
from jail.owner.covers import Covers
from jail.owner.workspace_watch import Tripwires
from jail.plan.plan import Plan
from jail.policy.options import Request
from jail.protocol import wire
from jail.protocol.spec import Spec, Supplied
from jail.protocol.wire import readable as readable
from jail.text import printable

if TYPE_CHECKING:
    from jail.api.stages import Staging
    from jail.owner.network import Egress

_ATTEMPTS = 8
_PATIENCE = 60.0
ENDED = "the jail has ended: it was closed, or one of its processes was killed"


class host_failures:
    """A full disk or a full descriptor table is a SetupError like any other."""

    def __init__(self, doing: str) -> None:
        self._doing = doing

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError):
            about = f" ({printable(str(error.filename))})" if error.filename else ""
            raise SetupError(f"cannot {self._doing}: {error.strerror or error}{about}") from error


def new_id() -> str:
    return os.urandom(6).hex()


def _tell_server(message: Any, fds: Sequence[int]) -> None:
    """If the server has just died, the socket that is among `fds` closes unanswered."""
    with wire.adopt(forkserver.connect()) as server, contextlib.suppress(ConnectionError):
        wire.send(server, message, fds)


def _ask_server(
    kind: str, spec: Spec, details: Any, *given: int
) -> tuple[Any, socket.socket, list[int]]:
    near, far = wire.pair()
    try:
        with far:
            _tell_server((kind, spec.packed(), details), [far.fileno(), *given])
        if not readable(near.fileno(), _PATIENCE):
            raise SetupError(f"the launcher did not answer in {_PATIENCE:.0f} s")
        reply, fds = wire.receive(near)
    except BaseException:
        near.close()
        raise
    return reply or ("lost", None), near, fds


class _Init:
    """The jail's first process. The kernel lets it die only after every other."""

    def __init__(self, pid: int, pidfd: int, control: socket.socket) -> None:
        self.pid, self.pidfd, self._control, self._opener = pid, pidfd, control, os.getpid()
        self.vacated = False  # The jail's last command has ended and left no process behind.

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            signal.pidfd_send_signal(self.pidfd, signal.SIGKILL)

    def release(self) -> None:
        try:
            if self._opener == os.getpid():  # A forked worker only lets go of its copy.
                self.kill()
                self._control.shutdown(socket.SHUT_WR)
                readable(self.pidfd, 0 if self.vacated else 10)
        finally:
            os.close(self.pidfd)


class Session:
    plan: Plan
    egress: "Egress | None"
    staging: "Staging | None"
    enforced: dict[str, str]

    def __init__(self, request: Request) -> None:
        self.request, self.id, self._opener = request, new_id(), os.getpid()
        # Other programs may be changing the workspace, so a plan can be stale when it arrives.
        for attempt in range(_ATTEMPTS):
            with host_failures("start the jail"), contextlib.ExitStack() as parts:
                self.plan = planner.prepared(request, afresh=attempt > 0)
                kind, details = self._launch(parts)
                if kind == "ready":
                    self._closer = weakref.finalize(self, parts.pop_all().close)
                    break
        else:
            moved = f"{details} kept changing while the jail was being built"
            raise SetupError(
                moved if kind == "moved" else "the launcher keeps dying; try `jail doctor`"
            )
        self.tripwires = Tripwires(self.plan)
        self._unsaid = list(self.plan.warnings)

    @property
    def unsaid(self) -> list[str]:
        return self._unsaid + self._covers.warnings()

    @unsaid.setter
    def unsaid(self, warnings: list[str]) -> None:
        self._unsaid = warnings

    def _launch(self, parts: contextlib.ExitStack) -> tuple[str, Any]:
        """`parts` closes in reverse: first the jail, then its proxy, then its stage."""
        self.trail = Trail(self.request, self.plan, self.id)
        self._covers = Covers(self.request, self.plan, self.trail)
        parts.callback(self._covers.close)
        spec, supplied = self.plan.spec, Supplied(self._add_stage(parts), self._add_proxy(parts))
        labels = {"JAIL_ID": self.id, "JAIL_PROFILE": self.plan.profile.name}
        owner = os.pidfd_open(os.getpid())
        try:
            (kind, details), self._control, fds = _ask_server(
                "launch",
                spec,
                (labels | {"JAIL_WORKSPACE": self.plan.workspace}, tuple(supplied)),
                owner,
                *filter(None, [self.request.hooks.observations]),
            )
        finally:
            os.close(owner)
        parts.enter_context(self._control)
        if kind == "error":
            raise SetupError(details)
        if kind == "ready":
            self.enforced = details["enforced"]
            self.init = _Init(details["init"], fds[0], self._control)
            parts.callback(self.init.release)
            self._covers.start(
                lambda kept, far: _tell_server(
                    ("keep", kept, (self.init.pid, spec.account)), [far, self.init.pidfd]
                )
            )
            if self.egress:
                self.egress.proxy.start(fds[1:])
        return kind, details

    def _add_stage(self, parts: contextlib.ExitStack) -> str | None:
        """Returns the stage's directory."""
        self.staging = None
        if not self.plan.is_staged:
            return None
        from jail.api.stages import Staging

        recorder = None if self.request.hooks.verifying else self.trail.recorder
        self.staging = Staging(self.plan, self.id, recorder)
        parts.callback(self.staging.finish)
        return self.staging.stored.directory

    def _add_proxy(self, parts: contextlib.ExitStack) -> str:
        """Returns the certificate of the proxy's authority, if it has one."""
        self.egress = None
        if not self.plan.profile.has_network:
            return ""
        from jail.owner.network import Egress

        session = weakref.proxy(self)  # The proxy's thread must not keep a dropped jail open.
        self.egress = Egress(
            self.plan, self.request.hooks, self.trail, lambda *r: session.obtain(*r)
        )
        parts.callback(self.egress.proxy.close)
        return self.egress.proxy.authority

    @property
    def closed(self) -> bool:
        return not self._closer.alive

    @property
    def alive(self) -> bool:
        return not self.ends_within(0)

    def ends_within(self, seconds: float) -> bool:
        return self.closed or readable(self.init.pidfd, seconds)

    def starved(self) -> bool:
        """Whether the OOM killer took the launcher itself. The fork server's last word says so."""
        with contextlib.suppress(OSError, ValueError):  # Another thread has closed the jail.
            if self.ends_within(1) and readable(self._control.fileno(), 10):
                return bool(self._control.recv(1, socket.MSG_PEEK))
        return False

    def close(self, *, wait: bool = True) -> None:
        """On return every command is gone; with `wait`, bubblewrap, launcher and cgroup too."""
        cleared = None
        if wait and self._opener == os.getpid():
            with contextlib.suppress(OSError):
                cleared = self._control.dup()
        self._closer()
        if cleared:
            with cleared:
                readable(cleared.fileno(), 10)  # The fork server closes its end last of all.

    def abort(self) -> None:
        """Kill everything in the jail, without waiting."""
        if not self.closed:
            self.init.kill()

    def mend(self) -> None:
        """Call before each use. Cheap unless the host has replaced a hidden or protected path."""
        if self.closed:
            raise SetupError(ENDED)
        with host_failures("reach the jail"):
            self._covers.catch_up()

    def ask(self, kind: str, argument: Any, fds: Sequence[int] = ()) -> socket.socket:
        """Send a request. Returns the channel on which the launcher will answer it."""
        near, far = wire.pair()
        try:
            with far:
                wire.send(self._control, (kind, argument), [far.fileno(), *fds])
        except OSError:
            near.close()
            if not self.alive or readable(self._control.fileno(), 0):
                raise SetupError(ENDED) from None
            raise
        return near

    def obtain(self, kind: str, argument: Any = None) -> list[int]:
        """Descriptors that the launcher opens in the jail. Its refusal is raised as OSError."""
        with host_failures("reach the jail"), self.ask(kind, argument) as channel:
            reply, fds = wire.receive(channel)
        if reply is None:
            raise SetupError(ENDED)
        if reply[0] == "failed":
            raise OSError(reply[1], os.strerror(reply[1]))
        return fds

    def drain(self, fds: Sequence[int]) -> None:
        wire.offer(self._control, ("drain", None), fds)
