"""The fork server's answer to each call that a jail's filter stops.

Whether a refused call goes on rests on who is calling and never on the call's memory, so there is
nothing to race: the launcher goes on, and no process in the jail does. The filter also stops a few
calls that it allows, because they may need help. Each of those has a trap.
"""

import contextlib
import os
import select
import time
from collections.abc import Callable

from jail.linux import rlimits, seccomp
from jail.linux.descriptors import closing
from jail.linux.loop import Loop
from jail.linux.seccomp import Notification
from jail.protocol.channel import Channel
from jail.protocol.client import SyscallRefused
from jail.protocol.launcher import Assisted
from jail.protocol.message import Message

_BURST, _PER_SECOND = 1000.0, 2000.0
_COST_OF_A_LOOK = 0.05  # At a call that needs no help, in refusals.
_MOST_WAITING = 64


class Gate:
    def __init__(
        self, loop: Loop, listener: int, launcher: int, link: Channel, names: dict[int, str]
    ) -> None:
        self._loop, self.listener = loop, listener
        self._launcher, self._link, self._names = launcher, link, names
        # By the call's name. A trap returns whether it has taken the call; if not, that is refused.
        self.traps: dict[str, Callable[[Notification], bool]] = {}
        self.resting_until: float | None = None  # Call `listen` again then.
        self._waiting: set[Channel] = set()
        self._last_report = ("", 0)
        self._allowance, self._counted_at = _BURST, time.monotonic()
        seccomp.wake_in_place(listener)
        self.listen()

    def listen(self) -> None:
        self.resting_until = None
        self._loop.watch(self.listener, self._answer)

    def rest(self, seconds: float) -> None:
        """Leave this jail's next call waiting for so long."""
        self._loop.forget(self.listener)
        self.resting_until = max(self.resting_until or 0, time.monotonic() + seconds)

    def _answer(self) -> None:
        if not self._loop.events & select.EPOLLIN:  # Nothing is under the filter any more.
            self._loop.forget(self.listener)
        elif (call := seccomp.receive(self.listener)) is None:
            return
        elif call.pid == self._launcher:
            seccomp.answer(self.listener, call, proceed=True)
        else:
            name = self._names.get(call.number, str(call.number))
            if name not in self.traps or not self.traps[name](call):
                self._refuse(name, call)
            self._charge()

    def _refuse(self, name: str, call: Notification) -> None:
        """The report goes before the answer, so the launcher has it when the command ends."""
        with contextlib.suppress(OSError):
            if (report := (name, rlimits.tag_of(call.pid))) != self._last_report:
                self._last_report = report
                self._link.offer(SyscallRefused(*report))
        seccomp.answer(self.listener, call, proceed=False)

    def _charge(self) -> None:
        """This work is outside the jail's CPU limit, so a jail gets only so much of it."""
        now = time.monotonic()
        earned = (now - self._counted_at) * _PER_SECOND
        self._allowance, self._counted_at = min(_BURST, self._allowance + earned) - 1, now
        if self._allowance < 0:
            self.rest(0.05)

    def let_through(self, call: Notification) -> bool:
        """For a trap: the call needs no help."""
        seccomp.answer(self.listener, call, proceed=True)
        self._allowance += 1 - _COST_OF_A_LOOK
        return True

    def refer(
        self,
        call: Notification,
        helper: Channel,
        request: Message,
        *,
        may_go_on: bool,
        link: str = "root",
    ) -> bool:
        """For a trap: have another process answer `Assisted`. Returns whether it was asked.

        It gets the directory behind `link` in the caller's /proc directory. If it closes its
        channel without an answer, `may_go_on` decides.
        """
        if len(self._waiting) >= _MOST_WAITING:
            return False
        with closing(os.open(f"/proc/{call.pid}/{link}", os.O_PATH | os.O_DIRECTORY)) as directory:
            if not seccomp.is_waiting(self.listener, call):  # Its pid may be another's by now.
                return False
            near, far = Channel.pair()
            with far:  # If the offer is lost, `near` just closes.
                helper.offer(request, [far.fileno(), directory])
        self._waiting.add(near)
        self._loop.watch(near.fileno(), lambda: self._pass_on(near, call, may_go_on))
        return True

    def _pass_on(self, channel: Channel, call: Notification, may_go_on: bool) -> None:
        reply = None
        with contextlib.suppress(OSError):
            reply, _ = channel.receive(wait=False)
        self._drop(channel)
        if isinstance(reply, Assisted):
            seccomp.finish(self.listener, call, reply.errno)
        else:
            seccomp.answer(self.listener, call, proceed=may_go_on)

    def _drop(self, channel: Channel) -> None:
        self._waiting.remove(channel)
        self._loop.forget(channel.fileno())
        channel.close()

    def close(self) -> None:
        for channel in list(self._waiting):
            self._drop(channel)
        self._loop.forget(self.listener)
        os.close(self.listener)
