"""The fork server: forks a launcher for each jail, and clears up after it."""

import contextlib
import gc
import os
import signal
import time

import psutil

from jail import feature_table
from jail.launcher import main as launcher
from jail.launcher.confined.spawner import ignored_signals
from jail.launcher.job import Job
from jail.launcher.setup.confine import Filters
from jail.linux import forks, privileges, rlimits, sonames
from jail.linux.descriptors import close_all
from jail.linux.loop import Loop
from jail.protocol.channel import Channel
from jail.protocol.launcher import JailEnded, Launch, SeccompListener, ToHelper
from jail.protocol.message import decode
from jail.server import bwrap, filter, root_calls, set_id, suspending, thread_names
from jail.server.gate import Gate
from jail.server.helper import Helper, ServedJail

# Seconds to wait for a killed jail: on the spot, and in all.
_QUICK_DEATH, _SLOW_DEATH = 0.005, 5.0


class Server:
    def __init__(self, requests: Channel) -> None:
        self._requests, self._open, self._loop = requests, True, Loop()
        self._jails: set[ServedJail] = set()
        self._dying: dict[ServedJail, float] = {}  # With the time at which each was killed.
        self._helpers: dict[str, Helper] = {}
        self._ignored_signals = ignored_signals()

    def serve(self) -> None:
        for row in feature_table.HELPERS:  # Now, while the caller is still planning.
            if row.applies is feature_table.always:
                self._helper(row.name)
        for row in feature_table.LAUNCH_STEPS:
            if row.applies is feature_table.always:
                feature_table.load(row.name)
        filter.warm_up(self._requests.readable)
        gc.freeze()  # Only now, or each jail's own objects would stay for good.
        gc.enable()
        self._loop.watch(self._requests.fileno(), self._take_request)
        while self._open or self._jails:
            self._loop.step(self._keep_time())
            for jail in list(self._dying):
                self._clear_up_if_gone(jail)
        for helper in self._helpers.values():
            helper.close()

    def _helper(self, name: str) -> Helper:
        if name not in self._helpers:
            self._helpers[name] = feature_table.load(name)(self._loop)
        return self._helpers[name]

    def _keep_time(self) -> float | None:
        """Do what is due. Returns the seconds until the next thing is."""
        times = [time.monotonic() + 0.002 if self._dying else None]
        for helper in self._helpers.values():
            if (due := helper.due()) and due <= time.monotonic():
                helper.look()
                due = helper.due()
            times.append(due)
        for jail in self._jails:
            if jail.gate and jail.gate.resting_until:
                if jail.gate.resting_until <= time.monotonic():
                    jail.gate.listen()
                times.append(jail.gate.resting_until)
        soonest = min((each for each in times if each), default=None)
        return soonest and soonest - time.monotonic()

    def _take_request(self) -> None:
        try:
            request, fds = self._requests.receive()
        except OSError:  # Out of descriptors. The owner sees the request's channel close.
            return
        if isinstance(request, Launch):
            control = Channel.adopt(fds[0])
            try:
                self._launch(ServedJail(request, control), request.labels, fds[1], fds[2:])
            except Exception as error:  # One jail's failure must not end the others.
                control.offer(launcher.failure(error))
                control.close()
            close_all(fds[1:])
        elif isinstance(request, ToHelper):
            self._pass_to_helper(request, fds)
        else:  # The owner has gone, or has started another server.
            self._loop.forget(self._requests.fileno())
            self._open = False

    def _pass_to_helper(self, request: ToHelper, fds: list[int]) -> None:
        """The jail may be unknown here: its owner starts a new server when its identity changes."""
        jail = next((jail for jail in self._jails if jail.id == request.jail), None)
        helper = self._helper(request.helper)
        helper.take_request(jail, decode(request.request), request.init, fds)

    def _launch(self, jail: ServedJail, labels: dict[str, str], owner: int, fds: list[int]) -> None:
        spec, filters = jail.spec, filter.choose(jail.spec.syscalls)
        jail.helpers = [
            self._helper(row.name) for row in feature_table.HELPERS if row.applies(spec)
        ]
        with contextlib.ExitStack() as until_forked:
            keep = [fd for helper in jail.helpers for fd in helper.prepare(jail, until_forked)]
            jail.link, far = Channel.pair()
            until_forked.enter_context(far)
            bubblewrap = bwrap.Bubblewrap(spec, labels)
            until_forked.callback(bubblewrap.close)
            keep += [jail.control.fileno(), far.fileno(), owner, *fds, *bubblewrap.descriptors()]
            job = Job(
                spec,
                jail.supplied,
                bubblewrap.progress,
                filters,
                self._ignored_signals,
                jail.control,
                far,
                owner,
                fds,
                jail.facts,
                warnings=[],
            )
            try:
                jail.bubblewrap, jail.owner = bubblewrap.pid, os.dup(owner)
                self._fork(jail, job, keep)
            except OSError:
                os.killpg(bubblewrap.pid, signal.SIGKILL)  # It has made no child yet.
                os.waitpid(bubblewrap.pid, 0)
                raise
            bubblewrap.proceed()
        self._jails.add(jail)
        self._loop.watch(jail.owner, lambda: self._end_orphan(jail))
        self._loop.watch(jail.link.fileno(), lambda: self._take_news(jail, filters))

    def _fork(self, jail: ServedJail, job: Job, keep: list[int]) -> None:
        rows = feature_table.LAUNCH_STEPS  # Loaded here, so that no later launcher has to.
        steps = [feature_table.load(row.name) for row in rows if row.applies(jail.spec)]

        def work() -> None:
            gc.freeze()  # Or a collection would copy every page that it shares with the server.
            try:
                launcher.main(job, steps)
            except BaseException as error:
                job.bubblewrap.end_if_orphaned()
                job.control.offer(launcher.failure(error))

        try:
            jail.launcher = forks.start("jail-launcher", work, keep)
            self._loop.watch_child(jail.launcher, lambda status: self._end_jail(jail, status))
        except OSError:
            os.close(jail.owner)
            raise

    def _end_orphan(self, jail: ServedJail) -> None:
        """The launcher watches the owner too, but it may be stuck on a file that does not open."""
        self._loop.forget(jail.owner)
        if jail not in self._dying:
            os.kill(jail.launcher, signal.SIGKILL)

    def _take_news(self, jail: ServedJail, filters: Filters) -> None:
        try:
            news, fds = jail.link.receive()
        except OSError:  # Out of descriptors, so the jail's filter would have nobody to answer it.
            os.kill(jail.launcher, signal.SIGKILL)
            return
        if news is None:
            self._loop.forget(jail.link.fileno())
        elif isinstance(news, SeccompListener):
            jail.gate = Gate(self._loop, fds[0], jail.launcher, jail.link, filters.launcher.names)
            on_files = root_calls if jail.spec.syscalls.root else set_id
            on_files.add_traps(jail.gate, jail.link, jail.spec.syscalls)
            suspending.add_traps(jail.gate, jail.link, jail.spec.syscalls)
            thread_names.add_traps(jail.gate, jail.spec.syscalls)
            for helper in jail.helpers:
                helper.add_traps(jail, jail.gate)
        else:
            for helper in jail.helpers:
                helper.take_news(jail, news)

    def _end_jail(self, jail: ServedJail, status: int) -> None:
        """The launcher has ended. Kill bubblewrap's process group, which holds the jail's init.

        Bubblewrap's own ties miss a death in mid set-up, and a holder that was stopped. The group
        id cannot have been reused: its leader is reaped only from here on.
        """
        self._loop.forget(jail.link.fileno())
        code = os.waitstatus_to_exitcode(status)
        causes = [helper.note_launcher_ended(jail, code) for helper in jail.helpers]
        if code < 0:
            died = JailEnded(f"its launcher died of signal {-code} ({signal.strsignal(-code)})")
            jail.control.offer(next((cause for cause in causes if cause), died))
        with contextlib.suppress(ProcessLookupError):
            os.killpg(jail.bubblewrap, signal.SIGKILL)
        self._dying[jail] = began = time.monotonic()
        # Most jails are gone at once, so wait for that while no other jail needs anything.
        while not self._clear_up_if_gone(jail) and time.monotonic() < began + _QUICK_DEATH:
            if not self._loop.stays_idle(0.0002):
                break

    def _clear_up_if_gone(self, jail: ServedJail) -> bool:
        waited = time.monotonic() - self._dying[jail]
        with contextlib.suppress(ChildProcessError):  # The whole group has been reaped.
            while waited < _SLOW_DEATH:
                if not os.waitpid(-jail.bubblewrap, os.WNOHANG)[0]:
                    self._reap_orphans(thoroughly=waited > 0.05)
                    return False
        self._clear_up(jail)
        return True

    def _clear_up(self, jail: ServedJail) -> None:
        self._jails.remove(jail)
        del self._dying[jail]
        for helper in jail.helpers:
            helper.clear_up(jail)
        self._loop.forget(jail.owner)
        os.close(jail.owner)
        if jail.gate:
            jail.gate.close()
        jail.link.close()
        jail.control.close()
        with contextlib.suppress(ChildProcessError):
            self._reap_orphans(thoroughly=False)  # The tracers of jails that have ended.

    def _reap_orphans(self, *, thoroughly: bool) -> None:
        """Init ends only once the dead launcher's commands are reaped, and they are ours now."""
        ours = self._loop.children | {jail.bubblewrap for jail in self._jails}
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
    rlimits.raise_open_files()
    sonames.load_pyseccomp()
    Server(requests).serve()
