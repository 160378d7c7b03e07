"""The fork server: forks a launcher for each jail, and clears up after it."""

import contextlib
import functools
import gc
import os
import resource
import select
import signal
import time
from collections.abc import Callable

import psutil

from jail.features.covers.server.keeper import CoverKeeper
from jail.features.covers.server.watches import Watches
from jail.features.limits.server import cgroups
from jail.features.limits.server.activity import Activity
from jail.launcher import main as launch
from jail.launcher.confined.spawner import ignored_signals
from jail.linux import privileges, sonames
from jail.linux.calls import pidfd_open
from jail.linux.descriptors import close_all, close_others, readable
from jail.linux.loop import Loop
from jail.protocol.channel import Channel
from jail.protocol.launcher import (
    CopyLayer,
    JailEnded,
    KeepCovers,
    Launch,
    OomKillsSeen,
    SeccompListener,
    StopWatching,
    WatchActivity,
)
from jail.protocol.spec import Cover, Spec, Supplied
from jail.server import bwrap, filter, helpers, thread_names
from jail.server.assistance import Assistance
from jail.server.gate import Gate

# Seconds to wait for a killed jail: on the spot, and in all.
_QUICK_DEATH, _SLOW_DEATH = 0.005, 5.0


class _Child:
    """A launcher, and what the server holds for its jail."""

    def __init__(self, pid: int, control: Channel) -> None:
        self.pid, self.pidfd = pid, pidfd_open(pid)
        # Held until everything is cleared up, so that its closing tells the owner so.
        self.control = control
        self.bubblewrap: int | None = None
        self.link: Channel | None = None
        self.gate: Gate | None = None
        self.owner: int | None = None  # A pidfd of the process that opened the jail.
        self.oom_kills_seen = 0
        self.id: str | None = None
        self.layer: str | None = None
        self.keeper: Channel | None = None  # The owner's channel for covers.


class Server:
    def __init__(self, requests: Channel) -> None:
        self._requests = requests
        self._open = True
        self._loop = Loop()
        self._children: set[_Child] = set()
        self._resting: dict[_Child, float] = {}
        self._dying: dict[_Child, float] = {}  # With the time at which each was killed.
        self._watches = Watches(self._loop)
        self._activity = Activity()
        self._keepers: list[CoverKeeper] = []
        self._cgroups = cgroups.Parents.find()
        self._ignored_signals = ignored_signals()

    def serve(self) -> None:
        self._cgroups.sweep()
        filter.warm_up(self._requests.readable)
        self._loop.watch(self._requests.fileno(), self._take_request)
        while self._open or self._children:
            self._loop.step(self._time_to_wait())
            if self._activity.due and self._activity.due <= time.monotonic():
                self._activity.look()
            for keeper in self._keepers:
                if keeper.due and keeper.due <= time.monotonic():
                    keeper.look()
            for child in list(self._dying):
                self._clear_up_if_gone(child)
            for child in [c for c, until in self._resting.items() if until <= time.monotonic()]:
                del self._resting[child]
                self._watch_gate(child)
        self._cgroups.leave()

    def _time_to_wait(self) -> float | None:
        now = time.monotonic()
        times = [*self._resting.values(), *(keeper.due for keeper in self._keepers if keeper.due)]
        if self._activity.due:
            times.append(self._activity.due)
        if self._dying:
            times.append(now + 0.002)
        return min(times) - now if times else None

    def _take_request(self) -> None:
        try:
            request, fds = self._requests.receive()
        except OSError:  # Out of descriptors. The owner sees the request's channel close.
            return
        if isinstance(request, KeepCovers):
            self._keep_covers(request, Channel.adopt(fds[0]), fds[1])
        elif isinstance(request, CopyLayer):
            self._copy_layer(request, fds)
        elif isinstance(request, Launch):
            control = Channel.adopt(fds[0])
            try:
                self._launch(request, control, *fds[1:])
            except Exception as error:  # One jail's failure must not end the others.
                control.offer(launch.failure(error))
                control.close()
            close_all(fds[1:])
        else:  # The owner has gone, or has started another server.
            self._loop.forget(self._requests.fileno())
            self._open = False

    def _copy_layer(self, request: CopyLayer, fds: list[int]) -> None:
        from jail.features.images.server import snapshots

        def work() -> None:
            snapshots.serve(request, Channel.adopt(fds[0]), fds[1])

        with contextlib.suppress(OSError):  # The owner sees the request's channel close.
            helpers.start(self._loop, "jail-snapshot", work, fds)
        close_all(fds)

    def _start_disk_meter(self, spec: Spec, supplied: Supplied) -> Channel:
        """Returns the launcher's end. The meter ends when that closes."""
        from jail.features.limits.server import disk_meter

        near, far = Channel.pair()
        with far:
            work = functools.partial(disk_meter.serve, far, spec, supplied)
            helpers.start(self._loop, "jail-disk", work, [far.fileno()])
        return near

    def _delete_layer(self, path: str) -> None:
        """For an owner that was killed. Should this fail too, the next jail's sweep has it."""
        from jail.features.images.storage import changes

        with contextlib.suppress(OSError):
            helpers.start(self._loop, "jail-delete", lambda: changes.delete(path), [])

    def _keep_covers(self, request: KeepCovers, owner: Channel, init_pidfd: int) -> None:
        init = (request.init, init_pidfd)
        keeper = CoverKeeper(self._loop, self._watches, owner, init, request.account)
        for child in self._children:
            if child.id == request.jail:
                child.keeper = owner
        keeper.add(map(Cover.unpacked, request.covers))
        self._keepers = [k for k in self._keepers if not k.ended or k.remounter] + [keeper]

    def _launch(
        self, request: Launch, control: Channel, owner: int, trace: int | None = None
    ) -> None:
        spec, supplied = Spec.unpacked(request.spec), Supplied(*request.supplied)
        filters = filter.choose(spec.syscalls)
        link, far = Channel.pair()
        meter = self._start_disk_meter(spec, supplied) if spec.limits.disk else None
        with far, meter or contextlib.nullcontext():
            bubblewrap = bwrap.Bubblewrap(spec, request.labels)
            job = launch.Job(
                spec,
                supplied,
                bubblewrap,
                filters,
                self._cgroups,
                self._ignored_signals,
                control,
                far,
                owner,
                trace,
                meter,
            )
            keep = [far.fileno(), owner, *bubblewrap.descriptors()]
            if trace is not None:
                keep.append(trace)
            if meter:
                keep.append(meter.fileno())
            try:
                child = self._fork(lambda: launch.launch(job), control, keep)
            except OSError:
                os.killpg(bubblewrap.pid, signal.SIGKILL)  # It has made no child yet.
                os.waitpid(bubblewrap.pid, 0)
                raise
            else:
                bubblewrap.proceed()
            finally:
                bubblewrap.let_go()
        child.bubblewrap = bubblewrap.pid
        child.link, child.id = link, request.labels.get("JAIL_ID")
        child.owner, child.layer = os.dup(owner), supplied.layer_directory
        self._loop.watch(child.owner, lambda: self._end_orphan(child))
        self._loop.watch(
            link.fileno(), lambda: self._take_news(child, filters.launcher.names, spec)
        )

    def _end_orphan(self, child: _Child) -> None:
        """The launcher watches the owner too, but it may be stuck on a file that does not open."""
        assert child.owner is not None
        self._loop.forget(child.owner)
        if child not in self._dying:
            os.kill(child.pid, signal.SIGKILL)

    def _fork(self, work: Callable[[], None], control: Channel, keep: list[int]) -> _Child:
        gc.freeze()  # Or a collection in the child would copy every page that it shares with us.
        gc.enable()
        if (pid := os.fork()) == 0:
            try:
                close_others([control.fileno(), *keep])
                work()
            except BaseException as error:
                control.offer(launch.failure(error))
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

    def _take_news(self, child: _Child, names: dict[int, str], spec: Spec) -> None:
        assert child.link is not None
        try:
            news, fds = child.link.receive()
        except OSError:  # Out of descriptors, so the jail's filter would have nobody to answer it.
            os.kill(child.pid, signal.SIGKILL)
            return
        if isinstance(news, SeccompListener):
            assistance = Assistance(self._loop, fds[0], child.link, spec.syscalls)
            opens = thread_names.trapped_opens(spec.syscalls)
            child.gate = Gate(fds[0], child.pid, child.link, names, assistance, opens)
            child.gate.disk = spec.limits.disk if "fallocate" not in spec.syscalls.deny else None
            self._watch_gate(child)
        elif isinstance(news, OomKillsSeen):
            child.oom_kills_seen = news.count
        elif isinstance(news, WatchActivity):
            self._activity.watch(child.link, child.pid, news)
        elif isinstance(news, StopWatching):
            self._activity.forget(child.link)
        else:
            self._loop.forget(child.link.fileno())

    def _watch_gate(self, child: _Child) -> None:
        gate = child.gate
        assert gate is not None

        def answer() -> None:
            if not self._loop.events & select.EPOLLIN:  # Nothing is under the filter any more.
                self._loop.forget(gate.listener)
            elif rest := gate.answer(child.keeper):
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
            self._activity.forget(child.link)
        code = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
        if code < 0:
            child.control.offer(self._cause_of_death(child, -code))
        if child.bubblewrap:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.bubblewrap, signal.SIGKILL)
        self._dying[child] = began = time.monotonic()
        # Most jails are gone at once, so wait for that while no other jail needs anything.
        while not self._clear_up_if_gone(child) and time.monotonic() < began + _QUICK_DEATH:
            if not self._loop.stays_idle(0.0002):
                break

    def _cause_of_death(self, child: _Child, number: int) -> JailEnded:
        if number == signal.SIGKILL and self._cgroups.oom_kills(child.pid) > child.oom_kills_seen:
            return JailEnded("it ran out of memory", out_of_memory=True)
        return JailEnded(f"its launcher died of signal {number} ({signal.strsignal(number)})")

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
            self._cgroups.remove(child.pid)
        if child.layer and child.owner is not None and readable(child.owner, 0):
            self._delete_layer(child.layer)
        for fd in (child.pidfd, child.owner, child.gate.listener if child.gate else None):
            if fd is not None:
                self._loop.forget(fd)
                os.close(fd)
        if child.gate:
            child.gate.assistance.close()
        if child.link:
            child.link.close()
        child.control.close()
        self._cgroups.sweep_if_due()
        with contextlib.suppress(ChildProcessError):
            self._reap_orphans(thoroughly=False)  # The tracers of jails that have ended.

    def _reap_orphans(self, *, thoroughly: bool) -> None:
        """Init ends only once the dead launcher's commands are reaped, and they are ours now."""
        ours = {pid for child in self._children for pid in (child.pid, child.bubblewrap)}
        ours |= {keeper.remounter for keeper in self._keepers}
        while dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if dead.si_pid in ours:  # Its handler reaps it. Till then waitid shows no other.
                break
            os.waitpid(dead.si_pid, 0)
        if dead and thoroughly:
            for orphan in psutil.Process().children():
                if orphan.pid not in ours:
                    os.waitpid(orphan.pid, os.WNOHANG)


def serve(requests: Channel) -> None:
    privileges.adopt_orphans()
    privileges.set_name("jail-server")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    sonames.load_pyseccomp()
    Server(requests).serve()
