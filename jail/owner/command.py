"""The owner's side of one command: its records, the launcher's messages, and its report."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Sequence

from jail.client.link import Command
from jail.errors import ProfileError, SetupError
from jail.owner import outcome
from jail.owner.launcher import Launcher
from jail.owner.outcome import Ending
from jail.owner.part import Finished, Login
from jail.owner.reporter import Reporter, new_id
from jail.plan.plan import Plan
from jail.protocol.client import Report, Run, Started, Suspended, SyscallRefused
from jail.protocol.launcher import Exited, JailEnded, NotSpawned, Spawn

# The launcher keeps the timeout. If it says nothing for this much longer, the whole jail is ended.
_GRACE = 12.0
_GRACE_FOR_THE_LAST = 1.0
_STUCK = JailEnded("its launcher did not end a command at the timeout")


def _environment(plan: Plan, run: Run, login: Login) -> dict[str, str]:
    env = dict(run.terminal_env) | plan.env | dict(login.variables)
    for name, value in run.env:
        if (fixed := plan.fixed_env.get(name, value)) is None:
            raise ProfileError(
                f"env: {name} is a credential of the profile {plan.profile.name}, whose value must "
                "stay outside the jail; set it in the environment that opens the jail"
            )
        env[name] = fixed
    return env


class OwnedCommand(Command):
    def __init__(
        self,
        run: Run,
        stdio: Sequence[int],
        login: Login,
        plan: Plan,
        launcher: Launcher,
        reporter: Reporter,
        close_jail: Callable[[], None] | None,
    ) -> None:
        self._plan, self._launcher, self._reporter = plan, launcher, reporter
        self._run, self._close_jail, self.id, self.refused = run, close_jail, new_id(), []
        self._cwd = os.path.join(plan.start_directory, run.cwd) if run.cwd else plan.start_directory
        self._env = _environment(plan, run, login)
        self._timeout = plan.profile.timeout
        if run.timeout is not None:
            self._timeout = None if run.timeout == "none" else float(run.timeout)
        self._final_message: Exited | NotSpawned | JailEnded | None = None
        self._give_up_at: float | None = None
        self.until_started = contextlib.ExitStack()  # Closed once the launcher has answered.
        self._marks = reporter.marks()
        self._line = reporter.log.command(self.id, run.argv, self._cwd, run.env)
        self._is_recorded = False
        self.argv, self.started_at = run.argv, time.time()
        self._began = self._ended_at = time.monotonic()
        spawn = Spawn(
            argv=run.argv,
            env=self._env,
            cwd=self._cwd,
            timeout=self._timeout,
            umask=run.umask,
            terminal=run.terminal,
            job_control=run.job_control,
            announce=run.announce,
            last=run.last,
            code=run.code,
            ids=login.ids,
        )
        try:
            self.channel = launcher.ask(spawn, stdio)
        except BaseException:
            self._record_unreported("not_started", 125)
            raise

    def receive(self) -> None:
        try:
            message, _ = self.channel.receive(wait=False)
        except BlockingIOError:  # Another thread has taken it.
            return
        if isinstance(message, Started):
            self.started = True
            self.until_started.close()
            self.tell(Started(self.id))
        elif isinstance(message, Suspended):
            self.tell(message)
        elif isinstance(message, SyscallRefused):
            denial = outcome.syscall(self._plan, message.name)
            self.refused.append(denial._packed())
            self._reporter.log.refused(denial, self.id, outcome.raises_alert(denial))
            self.tell(message.replace(denial=denial._packed()))
        elif isinstance(message, Exited | NotSpawned):
            self._end(message)
        elif not self.ended:
            self._end(self._launcher.why_ended())

    def _end(self, final: Exited | NotSpawned | JailEnded) -> None:
        self._final_message, self.ended = final, True
        self._ended_at = final.ended_at if isinstance(final, Exited) else time.monotonic()
        self.until_started.close()
        if isinstance(final, Exited) and final.jail_is_empty:
            self._launcher.is_vacated = True
        elif self._run.last:
            self._launcher.kill()  # The jail can be coming down while we make the report.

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
            self._launcher.kill(_STUCK)
            self._end(_STUCK)
        return self._give_up_at - now

    @property
    def is_running(self) -> bool:
        return not (self.ended or self._is_recorded)

    def raise_if_misplaced(self) -> None:
        """A `cwd` that cannot be entered is the caller's mistake, and gets no report."""
        final = self._final_message
        if isinstance(final, NotSpawned) and final.step == "chdir":
            self._record_unreported("not_started", 125)
            raise ProfileError(f"cwd: {self._cwd}: {os.strerror(final.errno)}")

    def finish(self, stdout: bytes, stderr: bytes) -> Report:
        self.raise_if_misplaced()
        finished = Finished(self.id, self._line, self._ending(), self._ended_at - self._began)
        finished.argv, finished.env = self._run.argv, self._run.env
        finished.output = stdout, stderr
        if self._close_jail:
            finished.close_jail = self._close_jail
        self._reporter.review(finished, self._marks)
        self._is_recorded = True
        report = self._reporter.report(finished, self._plan, self._cwd, self._env.get("PATH"))
        if self._timeout:
            report.enforced["timeout"] = "launcher"
        return report

    def _ending(self) -> Ending:
        plan, final = self._plan, self._final_message
        if isinstance(final, Exited):
            return outcome.exited(plan, self._timeout, final)
        if isinstance(final, NotSpawned):
            name = os.fsdecode(self._run.argv[0])
            return outcome.not_spawned(plan, name, self._cwd, self._env, final.errno)
        assert final is not None, "the command has not ended"
        if failure := self._reporter.failure:
            final = JailEnded(failure)
        return outcome.aborted(plan, final, self._timeout if final is _STUCK else None)

    def close(self) -> None:
        self.channel.close()
        self.until_started.close()
        self._record_unreported("abandoned", 128 + signal.SIGKILL)

    def _record_unreported(self, what: str, exit_code: int) -> None:
        """Every command record gets its result record, also when the caller gets no Result."""
        if not self._is_recorded:
            self._is_recorded = True
            with contextlib.suppress(SetupError):  # An error is on its way to the caller already.
                self._reporter.log.write(
                    "result", "low", what, self._line[:200], id=self.id, exit_code=exit_code
                )
