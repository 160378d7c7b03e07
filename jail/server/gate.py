"""The fork server's answer to each call that a jail's filter stops.

Whether a refused call goes on rests on who is calling and never on the call's memory, so there is
nothing to race: the launcher goes on, and no process in the jail does. Calls that the filter allows
come here too: renames that may need help (assistance.py), and opens that may be to name a thread
(thread_names.py).
"""

import contextlib
import errno
import resource
import stat
import time

from jail.launcher.confined.processes import TAG_LIMIT
from jail.linux import seccomp
from jail.protocol.channel import Channel
from jail.protocol.launcher import DiskRefused, GateRefused
from jail.server import thread_names
from jail.server.assistance import MODE_ARGUMENT, Assistance

_SET_ID = stat.S_ISUID | stat.S_ISGID
_FALLOC_FL_PUNCH_HOLE, _ALLOCATED_PER_SECOND = 2, 1 << 30
_BURST, _PER_SECOND = 1000.0, 2000.0
_COST_OF_A_LOOK = 0.05  # At a call that needs no help, in refusals.


class Gate:
    def __init__(
        self,
        listener: int,
        launcher: int,
        link: Channel,
        names: dict[int, str],
        assistance: Assistance,
        opens: dict[int, bool],
    ):
        self._opens = opens
        self.assistance = assistance
        self.disk: int | None = None  # The limit, if fallocate comes here for its sake.
        self.listener = listener
        self._launcher, self._link, self._names = launcher, link, names
        seccomp.wake_in_place(listener)
        self._last_report = (0, "")
        self._allowance, self._counted_at = _BURST, time.monotonic()

    def answer(self, owner: Channel | None) -> float:
        """Answer the call that is waiting. Returns the seconds to leave this jail's next one."""
        call = seccomp.receive(self.listener)
        if call is None:
            return 0
        name = self._names.get(call.number, str(call.number))
        if call.pid == self._launcher:
            seccomp.answer(self.listener, call, proceed=True)
            return 0
        if name == "fallocate" and self.disk:
            return self._allocate(call, self.disk)
        if name in MODE_ARGUMENT and call.arguments[MODE_ARGUMENT[name]] & _SET_ID:
            if self.assistance.chmod(name, call):
                return self._penalty()
        elif name in self.assistance.renames:
            if self.assistance.rename(name, call, owner):
                return self._penalty()
            seccomp.answer(self.listener, call, proceed=True)
            return self._penalty(_COST_OF_A_LOOK)
        elif name == "openat" and thread_names.is_trapped(self._opens, call):
            if thread_names.open_name(self.listener, call):
                return self._penalty()
            seccomp.answer(self.listener, call, proceed=True)
            return self._penalty(_COST_OF_A_LOOK)
        self._report(call.pid, name)
        seccomp.answer(self.listener, call, proceed=False)
        return self._penalty()

    def _allocate(self, call: seccomp.Notification, limit: int) -> float:
        """fallocate takes gigabytes in a moment, so it is slowed to the pace of writing."""
        _, mode, _, length = call.arguments[:4]
        if mode & _FALLOC_FL_PUNCH_HOLE:
            length = 0
        if length > limit:
            with contextlib.suppress(OSError):
                self._link.offer(DiskRefused(resource.prlimit(call.pid, TAG_LIMIT)[1]))
            seccomp.finish(self.listener, call, errno.EDQUOT)
            return self._penalty()
        seccomp.answer(self.listener, call, proceed=True)
        return max(self._penalty(_COST_OF_A_LOOK), min(length / _ALLOCATED_PER_SECOND, 1.0))

    def _report(self, pid: int, name: str) -> None:
        """Sent before the answer, so the launcher has it by the time the command ends."""
        try:
            report = (resource.prlimit(pid, TAG_LIMIT)[1], name)
        except OSError:
            return
        if report != self._last_report:
            self._last_report = report
            self._link.offer(GateRefused(*report))

    def _penalty(self, cost: float = 1) -> float:
        """This work is outside the jail's CPU limit, so a jail gets only so much of it."""
        now = time.monotonic()
        earned = (now - self._counted_at) * _PER_SECOND
        self._allowance, self._counted_at = min(_BURST, self._allowance + earned) - cost, now
        return 0.05 if self._allowance < 0 else 0
