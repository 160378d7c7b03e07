"""The fork server: forks a launcher for each jail, and clears up after it."""

import contextlib
import gc
import os
import resource
import signal
import socket
import time
from collections.abc import Callable
from typing import Any

from jail.launcher import bwrap, cgroups, filter, main, wire
from jail.launcher.gate import Gate
from jail.launcher.loop import Loop
from jail.linux import privileges
from jail.plan.spec import Spec


class _Child:
    def __init__(self, pid: int, control: socket.socket) -> None:
        self.pid, self.pidfd = pid, os.pidfd_open(pid)
        # Held until everything is cleared up, so that its closing tells the caller so.
        self.control = control
        self.link: socket.socket | None = None
        self.gate: Gate | None = None


class Server:
    def __init__(self, requests: socket.socket) -> None:
        self._requests = requests
        self._open = True
        self._loop = Loop()
        self._children: set[_Child] = set()
        self._resting: dict[_Child, float] = {}
        self._home = cgroups.Home.find()

    def serve(self) -> None:
        self._home.sweep()
        self._loop.watch(self._requests.fileno(), self._take_request)
        while self._open or self._children:
            self._loop.step(0.05 if self._resting else None)
            for child in [c for c, until in self._resting.items() if until <= time.monotonic()]:
                del self._resting[child]
                self._watch_gate(child)
        self._home.sweep()

    def _take_request(self) -> None:
        try:
            message, fds = wire.receive(self._requests)
        except OSError:  # Out of descriptors. The caller sees its socket close.
            return
        if message is None:
            self._loop.forget(self._requests.fileno())
            self._open = False
            return
        kind, packed, details = message
        control = wire.adopt(fds[0])
        try:
            start = self._launch if kind == "launch" else self._mend
            start(Spec.unpacked(packed), details, control, fds[1])
        except Exception as error:  # One jail's failure must not end the others.
            wire.offer(control, main.failure(error))
            control.close()
        os.close(fds[1])

    def _launch(self, spec: Spec, labels: Any, control: socket.socket, owner: int) -> None:
        flags, filters = bwrap.optional_flags(spec.bwrap[0]), filter.choose(spec.syscalls)
        link, far = wire.pair()
        with far:
            job = main.Job(spec, labels, flags, filters, self._home, control, far, owner)
            child = self._fork(lambda: main.launch(job), control, [far.fileno(), owner])
        child.link = link
        self._loop.watch(link.fileno(), lambda: self._take_listener(child, filters.launcher.names))

    def _mend(self, spec: Spec, init: int, control: socket.socket, pidfd: int) -> None:
        self._fork(lambda: main.mend(spec, init, pidfd), control, [pidfd])

    def _fork(self, work: Callable[[], None], control: socket.socket, keep: list[int]) -> _Child:
        gc.freeze()
        if (pid := os.fork()) == 0:
            try:
                os.setsid()
                wire.close_others([control.fileno(), *keep])
                work()
                wire.offer(control, ("done", None))
            except BaseException as error:
                wire.offer(control, main.failure(error))
            finally:
                os._exit(0)
        try:
            child = _Child(pid, control)
        except OSError:
            self._end(pid)
            raise
        self._children.add(child)
        self._loop.watch(child.pidfd, lambda: self._clear_up(child))
        return child

    def _take_listener(self, child: _Child, names: dict[int, str]) -> None:
        assert child.link is not None
        self._loop.forget(child.link.fileno())
        try:
            _, fds = wire.receive(child.link)
        except OSError:
            os.kill(child.pid, signal.SIGKILL)
            return
        if fds:
            child.gate = Gate(fds[0], child.pid, child.link, names)
            self._watch_gate(child)

    def _watch_gate(self, child: _Child) -> None:
        gate = child.gate
        assert gate is not None

        def answer() -> None:
            rest = gate.answer()
            if rest != 0:
                self._loop.forget(gate.listener)
            if rest:
                self._resting[child] = time.monotonic() + rest

        self._loop.watch(gate.listener, answer)

    def _clear_up(self, child: _Child) -> None:
        self._children.remove(child)
        self._resting.pop(child, None)
        self._end(child.pid)
        for fd in (child.pidfd, *([child.gate.listener] if child.gate else [])):
            self._loop.forget(fd)
            os.close(fd)
        if child.link:
            self._loop.forget(child.link.fileno())
            child.link.close()
        child.control.close()

    def _end(self, launcher: int) -> None:
        """Bubblewrap and the jail's init share the launcher's process group.

        Killing it covers what their own ties miss: a launcher that died in mid set-up. The group
        id cannot have been reused, as the launcher is not yet reaped.
        """
        for kill in (os.kill, os.killpg):
            with contextlib.suppress(ProcessLookupError):
                kill(launcher, signal.SIGKILL)
        os.waitpid(launcher, 0)
        # Init ends only once the launcher's orphaned commands are reaped, and those are ours now.
        with contextlib.suppress(ChildProcessError):
            deadline = time.monotonic() + 5
            while time.monotonic() < deadline:
                if not (os.waitpid(-launcher, os.WNOHANG)[0] or self._reap_one()):
                    time.sleep(0.0002)
        self._home.remove(launcher)

    def _reap_one(self) -> bool:
        """Reap any dead child. Another launcher is cleared up on the spot, or it would block."""
        dead = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if dead is None:
            return False
        if other := next((child for child in self._children if child.pid == dead.si_pid), None):
            self._clear_up(other)
        else:
            os.waitpid(dead.si_pid, 0)
        return True


def serve(requests: socket.socket) -> None:
    privileges.adopt_orphans()
    privileges.set_name("jail-server")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    Server(requests).serve()
