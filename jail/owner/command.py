"""The owner's side of one command: its records, the launcher's messages, and its report."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from jail.client.link import Command
from jail.errors import ProfileError, SetupError
from jail.features.audit.owner import new_id
from jail.owner import outcome
from jail.owner.outcome import Ending
from jail.protocol.client import Refused, Report, Run, Started
from jail.protocol.launcher import (
    Exited,
    JailEnded,
    NotSpawned,
    SendSignal,
    Spawn,
    Spawned,
    SyscallRefused,
)
from jail.protocol.message import Message

if TYPE_CHECKING:
    from jail.owner.owner import Owner

# The launcher keeps the timeout. If it says nothing for this much longer, the whole jail is ended.
_GRACE = 12.0
_GRACE_FOR_THE_LAST = 1.0
_STUCK = JailEnded("its launcher did not end a command at the timeout")


class OwnedCommand(Command):
    on_event: Callable[[Message], None] | None = None  # To pass events on to a remote client.

    def __init__(self, owner: "Owner", run: Run, stdio: Sequence[int]) -> None:
        plan = owner.plan
        self._owner, self._run, self.id, self.refused = owner, run, new_id(), []
        self._cwd = plan.start_directory
        if cwd := run.cwd or owner.asked.cwd:
            self._cwd = os.path.join(self._cwd, cwd)
        self._env = dict(run.terminal_env) | plan.env | dict(run.env)
        self._timeout = plan.profile.timeout
        if run.timeout is not None:
            self._timeout = None if run.timeout == "none" else float(run.timeout)
        self._last_word: Exited | NotSpawned | JailEnded | None = None
        self._give_up_at: float | None = None
        self._mark = owner.network.mark() if owner.network else 0
        self._trace_mark = owner.trace.mark() if owner.trace else 0
        self._line = owner.audit.command(self.id, run.argv, self._cwd, run.env)
        self._is_recorded = False
        self._began = self._ended_at = time.monotonic()
        spawn = Spawn(
            argv=run.argv,
            env=self._env,
            cwd=self._cwd,
            timeout=self._timeout,
            umask=run.umask,
            terminal=run.terminal,
            announce=run.announce,
            last=run.last,
            code=run.code,
        )
        try:
            self.channel = owner.launcher.ask(spawn, stdio)
        except BaseException:
            self._record_unreported("not_started", 125)
            raise

    def receive(self) -> None:
        try:
            message, _ = self.channel.receive(wait=False)
        except BlockingIOError:  # Another thread has taken it.
            return
        if isinstance(message, Spawned):
            self.started = True
            self._tell(Started())
        elif isinstance(message, SyscallRefused):
            denial = outcome.syscall(self._owner.plan, message.name)
            self.refused.append(denial._packed())
            self._owner.audit.refused(denial, self.id, grave=outcome.is_grave(denial))
            self._tell(Refused(denial._packed()))
        elif isinstance(message, Exited | NotSpawned):
            self._end(message)
        elif not self.ended:
            self._end(self._owner.launcher.why_ended())

    def _tell(self, event: Message) -> None:
        if self.on_event:
            self.on_event(event)

    def _end(self, last_word: Exited | NotSpawned | JailEnded) -> None:
        self._last_word, self._ended_at, self.ended = last_word, time.monotonic(), True
        if isinstance(last_word, Exited) and last_word.jail_is_empty:
            self._owner.launcher.is_vacated = True
        elif self._run.last:
            self._owner.launcher.kill()  # The jail can be coming down while we make the report.

    def check_deadline(self) -> float | None:
        if self._timeout is None or self.ended:
            return None
        now = time.monotonic()
        if now < self._began + self._timeout:
            return self._began + self._timeout - now
        # The grace starts when we notice: the launcher may have been frozen along with us.
        if self._give_up_at is None:
            self._give_up_at = now + (_GRACE_FOR_THE_LAST if self._run.last else _GRACE)
        if now >= self._give_up_at and not self.channel.readable(0):
            self._owner.launcher.kill(_STUCK)
            self._end(_STUCK)
        return self._give_up_at - now

    def send_signal(self, number: int) -> None:
        self.channel.offer(SendSignal(int(number)))

    def finish(self, stdout: bytes, stderr: bytes) -> Report:
        owner, word = self._owner, self._last_word
        if isinstance(word, NotSpawned) and word.step == "chdir":
            self._record_unreported("not_started", 125)
            raise ProfileError(f"cwd: {self._cwd}: {os.strerror(word.errno)}")
        ending, duration = self._ending(), self._ended_at - self._began
        if owner.trace and isinstance(word, Exited):
            ending = owner.trace.explained(owner.plan_with_layer, ending, self._trace_mark)
        warnings = owner.take_warnings()
        if owner.network and ending.exit_code != 0:
            warnings += owner.network.agent_problems_since(self._mark)
        may_be_writing = owner.workspace_watch.armed and not owner.launcher.is_vacated
        if self._run.last and (owner.stage or may_be_writing):
            owner.close(wait=False)  # Nothing may still be writing while we look.
        changed = owner.workspace_watch.check(thorough=self._run.last or duration > 0.05)
        upper = owner.stage.stored.upper if owner.stage else None
        warnings += owner.workspace_watch.commits.check(self._run.argv, ending.exit_code, upper)
        self._is_recorded = True
        warnings += owner.audit.result(
            self.id, self._line, ending, duration, (stdout, stderr), self._run.env, changed
        )
        report = outcome.report(owner, self.id, ending, duration, self._mark, warnings, changed)
        if self._timeout:
            report.enforced["timeout"] = "launcher"
        # A terminal, or `2>&1`, makes one stream of the two, which arrives as stdout.
        return outcome.with_hints(
            report, owner.plan_with_layer, self._cwd, self._env.get("PATH"), stderr or stdout
        )

    def _ending(self) -> Ending:
        plan = self._owner.plan_with_layer
        word, name = self._last_word, os.fsdecode(self._run.argv[0])
        if isinstance(word, Exited):
            return outcome.exited(plan, name, self._timeout, word)
        if isinstance(word, NotSpawned):
            return outcome.not_spawned(plan, name, self._cwd, self._env, word.errno)
        assert word is not None, "the command has not ended"
        if failure := self._owner.covers.failure:
            word = JailEnded(failure)
        return outcome.aborted(plan, word, self._timeout if word is _STUCK else None)

    def close(self) -> None:
        self.channel.close()
        self._record_unreported("abandoned", 128 + signal.SIGKILL)

    def _record_unreported(self, what: str, exit_code: int) -> None:
        """Every command record gets its result record, also when the caller gets no Result."""
        if not self._is_recorded:
            self._is_recorded = True
            with contextlib.suppress(SetupError):  # An error is on its way to the caller already.
                self._owner.audit.no_result(self.id, self._line, what, exit_code)
