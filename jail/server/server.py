"""The fork server: forks a launcher for each jail, and clears up after it."""

import contextlib
import gc
import os
import resource
import select
import signal
import socket
import time
from collections.abc import Callable
from typing import Any

import psutil

from jail.launcher.loop import Loop
from jail.linux import privileges
from jail.protocol import wire
from jail.protocol.spec import Cover, Spec, Supplied
from jail.server import bwrap, cgroups, filter
from jail.server import launch as main
from jail.server.gate import Gate
from jail.server.keeper import Keeper
from jail.server.watches import Watches
from jail.tools.learn.observer import Observer

_QUICK_DEATH, _SLOW_DEATH = (
    0.005,
    5.0,
)  # Seconds to wait for a killed jail: on the spot, and in all.


class _Child:
    def __init__(self, pid: int, control: socket.socket) -> None:
        self.pid, self.pidfd = pid, os.pidfd_open(pid)
        # Held until everything is cleared up, so that its closing tells the caller so.
        self.control = control
        self.bubblewrap: int | None = None
        self.link: socket.socket | None = None
        self.observer: Observer | None = None
        self.gate: Gate | None = None
        self.owner: int | None = None  # A pidfd of the process that opened the jail.
        self.oom_killed = False


class Server:
    def __init__(self, requests: socket.socket) -> None:
        self._requests = requests
        self._open = True
        self._loop = Loop()
        self._children: set[_Child] = set()
        self._resting: dict[_Child, float] = {}
        self._dying: dict[_Child, float] = {}  # With the time at which each was killed.
        self._watches = Watches(self._loop)
        self._keepers: list[Keeper] = []
        self._home = cgroups.Home.find()

    def serve(self) -> None:
        self._home.sweep()
        filter.warm_up(lambda: not select.select([self._requests], [], [], 0)[0])
        self._loop.watch(self._requests.fileno(), self._take_request)
        while self._open or self._children:
            self._loop.step(self._time_to_wait())
            for keeper in self._keepers:
                if keeper.due and keeper.due <= time.monotonic():
                    keeper.look()
            for child in list(self._dying):
                self._clear_up_if_gone(child)
            for child in [c for c, until in self._resting.items() if until <= time.monotonic()]:
                del self._resting[child]
                self._watch_gate(child)
        self._home.leave()

    def _time_to_wait(self) -> float | None:
        now = time.monotonic()
        times = [*self._resting.values(), *(keeper.due for keeper in self._keepers if keeper.due)]
        if self._dying:
            times.append(now + 0.002)
        return min(times) - now if times else None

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
        if kind == "keep":
            init, account = details
            keeper = Keeper(self._loop, self._watches, control, (init, fds[1]), account)
            keeper.add(map(Cover.unpacked, packed))
            self._keepers = [k for k in self._keepers if not k.ended or k.remounter] + [keeper]
            return
        try:
            labels, supplied = details
            self._launch(Spec.unpacked(packed), Supplied(*supplied), labels, control, *fds[1:])
        except Exception as error:  # One jail's failure must not end the others.
            wire.offer(control, main.failure(error))
            control.close()
        wire.close_all(fds[1:])

    def _launch(
        self,
        spec: Spec,
        supplied: Supplied,
        labels: Any,
        control: socket.socket,
        owner: int,
        notes: int = -1,
    ) -> None:
        filters = filter.choose(spec.syscalls)
        link, far = wire.pair()
        with far:
            bubblewrap = bwrap.Bubblewrap(spec, labels)
            job = main.Job(spec, supplied, bubblewrap, filters, self._home, control, far, owner)
            keep = [far.fileno(), owner, *bubblewrap.descriptors()]
            try:
                child = self._fork(lambda: main.launch(job), control, keep)
            except OSError:
                os.killpg(bubblewrap.pid, signal.SIGKILL)  # It has made no child yet.
                os.waitpid(bubblewrap.pid, 0)
                raise
            else:
                bubblewrap.proceed()
            finally:
                bubblewrap.let_go()
        child.bubblewrap = bubblewrap.pid
        child.link = link
        child.owner = os.dup(owner)
        self._loop.watch(child.owner, lambda: self._end_orphan(child))
        child.observer = Observer(os.dup(notes)) if spec.syscalls.observe else None
        self._loop.watch(link.fileno(), lambda: self._take_listener(child, filters.launcher.names))

    def _end_orphan(self, child: _Child) -> None:
        """The launcher watches the owner too, but it may be stuck on a file that does not open."""
        assert child.owner is not None
        self._loop.forget(child.owner)
        if child not in self._dying:
            os.kill(child.pid, signal.SIGKILL)

    def _fork(self, work: Callable[[], None], control: socket.socket, keep: list[int]) -> _Child:
        gc.freeze()  # Or a collection in the child would copy every page that it shares with us.
        gc.enable()
        if (pid := os.fork()) == 0:
            try:
                wire.close_others([control.fileno(), *keep])
                work()
            except BaseException as error:
                wire.offer(control, main.failure(error))
            finally:
                os._exit(0)
        try:
            child = _Child(pid, control)
        except OSError:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            raise
        self._children.add(child)
        self._loop.watch(child.pidfd, lambda: self._end_jail(child))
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
            child.gate = Gate(fds[0], child.pid, child.link, names, child.observer)
            self._watch_gate(child)

    def _watch_gate(self, child: _Child) -> None:
        gate = child.gate
        assert gate is not None

        def answer() -> None:
            if not self._loop.events & select.EPOLLIN:  # Nothing is under the filter any more.
                self._loop.forget(gate.listener)
            elif rest := gate.answer():
                self._loop.forget(gate.listener)
                self._resting[child] = time.monotonic() + rest

        self._loop.watch(gate.listener, answer)

    def _end_jail(self, child: _Child) -> None:
        """The launcher has ended. Kill bubblewrap's process group, which holds the jail's init.

        Bubblewrap's own ties miss a death in mid set-up, and a holder that was stopped. The group
        id cannot have been reused: its leader is reaped only from here on.
        """
        self._loop.forget(child.pidfd)
        if child.link:
            self._loop.forget(child.link.fileno())
        killed = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1]) == -signal.SIGKILL
        if child.bubblewrap:
            child.oom_killed = killed and self._home.ran_out_of_memory(child.pid)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.bubblewrap, signal.SIGKILL)
        self._dying[child] = began = time.monotonic()
        # Most jails are gone at once. One that has gigabytes to free must not hold up the others.
        while not self._clear_up_if_gone(child) and time.monotonic() < began + _QUICK_DEATH:
            time.sleep(0.0002)

    def _clear_up_if_gone(self, child: _Child) -> bool:
        waited = time.monotonic() - self._dying[child]
        with contextlib.suppress(ChildProcessError):  # The whole group has been reaped.
            while child.bubblewrap and waited < _SLOW_DEATH:
                if not os.waitpid(-child.bubblewrap, os.WNOHANG)[0]:
                    self._reap_orphans(thoroughly=waited > 0.05)
                    return False
        self._clear_up(child)
        return True

    def _clear_up(self, child: _Child) -> None:
        self._children.remove(child)
        del self._dying[child]
        self._resting.pop(child, None)
        if child.bubblewrap:
            self._home.remove(child.pid)
        if child.oom_killed:
            wire.offer(child.control, ("starved", None))
        for fd in (child.pidfd, child.owner, child.gate.listener if child.gate else None):
            if fd is not None:
                self._loop.forget(fd)
                os.close(fd)
        if child.observer:
            os.close(child.observer.sink)
        if child.link:
            child.link.close()
        child.control.close()
        self._home.sweep_if_due()

    def _reap_orphans(self, *, thoroughly: bool) -> None:
        """Init ends only once the dead launcher's commands are reaped, and they are ours now."""
        ours = {pid for child in self._children for pid in (child.pid, child.bubblewrap)}
        ours |= {keeper.remounter for keeper in self._keepers}
        while dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if dead.si_pid in ours:  # Reaped elsewhere. Until then waitid shows no other child.
                break
            os.waitpid(dead.si_pid, 0)
        for orphan in psutil.Process().children() if dead and thoroughly else ():
            if orphan.pid not in ours:
                os.waitpid(orphan.pid, os.WNOHANG)


def serve(requests: socket.socket) -> None:
    privileges.adopt_orphans()
    privileges.set_name("jail-server")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    Server(requests).serve()
