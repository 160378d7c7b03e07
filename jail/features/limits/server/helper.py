"""The fork server's share in limits: cgroups, disk meters, and the watch over resting jails."""

import contextlib
import errno
import functools
import signal
from collections.abc import Sequence

from jail.features.limits.launcher_setup.step import Means
from jail.features.limits.messages import DiskRefused, OomKillsSeen, StopWatching, WatchActivity
from jail.features.limits.server import cgroup_parents
from jail.features.limits.server.activity import Activity
from jail.linux import forks, rlimits, seccomp
from jail.linux.loop import Loop
from jail.protocol.channel import Channel
from jail.protocol.launcher import JailEnded
from jail.protocol.message import Message
from jail.server.gate import Gate
from jail.server.helper import Helper, ServedJail

_FALLOC_FL_PUNCH_HOLE, _ALLOCATED_PER_SECOND = 2, 1 << 30


class LimitHelper(Helper):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._activity, self._cgroups = Activity(), cgroup_parents.Parents()
        self._cgroups.sweep()

    def prepare(self, jail: ServedJail, until_forked: contextlib.ExitStack) -> Sequence[int]:
        meter = None
        if jail.spec.limits.disk:  # The meter ends when the launcher's end closes.
            from jail.features.limits.server import disk_meter

            meter, far = Channel.pair()
            until_forked.enter_context(meter)
            with far:
                work = functools.partial(disk_meter.serve, far, jail.spec, jail.supplied)
                self.loop.watch_child(forks.start("jail-disk", work, [far.fileno()]))
        jail.facts.add(Means(self._cgroups.places, meter))
        return [meter.fileno()] if meter else []

    def add_traps(self, jail: ServedJail, gate: Gate) -> None:
        if (limit := jail.spec.limits.disk) and "fallocate" not in jail.spec.syscalls.deny:
            gate.traps["fallocate"] = functools.partial(_allocate, gate, jail.link, limit)

    def take_news(self, jail: ServedJail, news: Message) -> None:
        if isinstance(news, OomKillsSeen):
            jail.facts.add(news)
        elif isinstance(news, WatchActivity):
            self._activity.watch(jail.link, news)
        elif isinstance(news, StopWatching):
            self._activity.forget(jail.link)

    def due(self) -> float | None:
        return min(filter(None, (self._activity.due, self._cgroups.sweep_at)), default=None)

    def look(self) -> None:
        if self._activity.due:
            self._activity.look()
        if self._cgroups.sweep_at:
            self._cgroups.sweep_if_due()

    def note_launcher_ended(self, jail: ServedJail, code: int) -> JailEnded | None:
        self._activity.forget(jail.link)
        seen = jail.facts.get(OomKillsSeen) or OomKillsSeen(0)
        if code == -signal.SIGKILL and self._cgroups.oom_kills(jail.launcher) > seen.count:
            return JailEnded("it ran out of memory", out_of_memory=True)
        return None

    def clear_up(self, jail: ServedJail) -> None:
        self._cgroups.remove(jail.launcher)
        self._cgroups.sweep_if_due()

    def close(self) -> None:
        self._cgroups.leave()


def _allocate(gate: Gate, launcher: Channel, limit: int, call: seccomp.Notification) -> bool:
    """fallocate takes gigabytes in a moment, so it is slowed to the pace of writing."""
    _, mode, _, length = call.arguments[:4]
    if mode & _FALLOC_FL_PUNCH_HOLE:
        length = 0
    if length <= limit:
        gate.rest(min(length / _ALLOCATED_PER_SECOND, 1.0))
        return gate.let_through(call)
    with contextlib.suppress(OSError):
        launcher.offer(DiskRefused(rlimits.tag_of(call.pid)))
    seccomp.finish(gate.listener, call, errno.EDQUOT)
    return True
