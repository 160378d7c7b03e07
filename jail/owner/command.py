"""One command in an open jail, from the request to its Result."""

import errno
import os
import signal
import time
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

from jail.errors import CommandError, ProfileError
from jail.owner import outcome
from jail.owner.owner import Session, new_id
from jail.policy import executed, options, schema, values
from jail.protocol import wire
from jail.result import Denial, Output, Result

Argv = Sequence[str | bytes | os.PathLike[str]]
Timeout = float | str | None

# The launcher keeps the timeout. Should it be starved or stopped, the caller ends the whole jail.
_GRACE = 12.0
_GRACE_FOR_THE_LAST = 1.0


class Call(NamedTuple):
    """A checked command, with whatever overrides the jail's settings for it."""

    argv: list[bytes]
    cwd: str | None = None
    env: tuple[tuple[str, str], ...] = ()
    timeout: tuple[float | None] | None = None  # Boxed, since None inside means no timeout.
    last: bool = False  # The jail closes after it.
    script: tuple[CodeType, tuple[Any, ...]] | None = None  # A probe of verify's, in place of argv.

    @classmethod
    def of(
        cls,
        argv: Argv,
        cwd: options.StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: Timeout = None,
    ) -> "Call":
        return cls(
            options.command(argv),
            None if cwd is None else schema.checked(values.path, cwd, "cwd"),
            () if env is None else schema.checked(values.variables, env, "env"),
            None if timeout is None else (schema.checked(values.duration, timeout, "timeout"),),
        )


class Command:
    """`stdio` is stdin, stdout and stderr; without the first, stdin is /dev/null."""

    def __init__(
        self,
        session: Session,
        call: Call,
        stdio: Sequence[int],
        *,
        terminal: int | None = None,
        announce: bool = False,
    ) -> None:
        plan = session.plan
        self.session, self.call, self.id = session, call, new_id()
        self.cwd = os.path.join(plan.spec.cwd, call.cwd) if call.cwd else plan.spec.cwd
        self.env = plan.env | dict(call.env) if call.env else plan.env
        self.timeout = call.timeout[0] if call.timeout else plan.profile.timeout
        self.report: tuple[str, Any] | None = None
        self.refused: list[Denial] = []  # System calls, so far.
        session.mend()
        self._mark = session.egress.mark() if session.egress else 0
        self._line = session.trail.starting(self.id, call.argv, self.cwd, call.env)
        self._began = self._ended = time.monotonic()
        order = (
            call.argv,
            self.env,
            self.cwd,
            self.timeout,
            terminal,
            announce,
            call.last,
            call.script,
        )
        self.channel = session.ask("run", order, stdio)

    def hear(self) -> None:
        """Take the launcher's next message. `report` is set once the command is over."""
        message, _ = wire.receive(self.channel)
        self._ended = time.monotonic()
        if message is None:
            late = self.timeout is not None and self._ended - self._began >= self.timeout
            message = ("starved", None) if self.session.starved() else ("lost", late)
        elif message == ("failed", ("exec", errno.ENOMEM)) and self.session.ends_within(1):
            message = ("lost", False)  # That is how fork says that the pid namespace is dying.
        if message[0] == "refused":
            denial = outcome.syscall(self.session.plan, message[1])
            self.refused += [denial] * (denial not in self.refused)
            self.session.trail.refused(denial, self.id, grave=outcome.is_grave(denial))
        elif message[0] != "started":
            self.report = message
            if message[0] == "ended" and message[1]["vacated"]:
                self.session.init.vacated = True
            elif self.call.last:
                self.session.abort()  # The jail can be coming down while we make the Result.

    def patience(self) -> float | None:
        """How long to wait for the launcher before calling this again."""
        if self.timeout is None:
            return None
        grace = _GRACE_FOR_THE_LAST if self.call.last else _GRACE
        left = self._began + self.timeout + grace - time.monotonic()
        if left > 0:
            return min(left, 3600)
        self.session.abort()
        self.report, self._ended = ("lost", True), time.monotonic()
        return 0

    def send_signal(self, number: int) -> None:
        wire.offer(self.channel, int(signal.Signals(number)))

    def result(
        self,
        stdout: Output,
        stderr: Output,
        truncated: bool = False,
        streamed: Sequence[bytes] = (),
    ) -> Result[Output]:
        """Call once. `streamed` is output for the audit log that the Result does not hold."""
        assert self.report is not None
        session, (kind, details) = self.session, self.report
        if kind == "failed" and details[0] == "cwd":
            raise ProfileError(f"cwd: {self.cwd}: {os.strerror(details[1])}")
        name, duration = os.fsdecode(self.call.argv[0]), self._ended - self._began
        if kind == "failed":
            ending = outcome.unstarted(session.plan, name, self.cwd, self.env, details[1])
        elif kind == "starved":
            ending = outcome.starved(session.plan)
        elif kind == "lost":
            ending = outcome.lost(session.plan, self.timeout if details else None)
        else:
            ending = outcome.ended(session.plan, name, self.timeout, details)
        unsaid, session.unsaid = session.unsaid, []
        if self.call.last and (
            session.staging or (session.tripwires.armed and not session.init.vacated)
        ):
            session.close(wait=False)  # Nothing may still be writing while we look.
        tripped = session.tripwires.check(thorough=self.call.last or duration > 0.05)
        upper = session.staging.stored.upper if session.staging else None
        about_git = session.tripwires.commits.check(self.call.argv, ending.exit_code, upper)
        result = Result(
            status=ending.status,
            exit_code=ending.exit_code,
            stdout=stdout,
            stderr=stderr,
            truncated=truncated,
            duration=duration,
            cpu_time=details["cpu_time"] if kind == "ended" else None,
            peak_memory=details["peak_memory"] if kind == "ended" else None,
            denials=ending.denials
            + (session.egress.refused_since(self._mark) if session.egress else []),
            warnings=unsaid
            + ending.warnings
            + about_git
            + [f"the command changed {path}: {executed.WARNING}" for path in tripped],
            enforced=session.enforced | ({"timeout": "launcher"} if self.timeout else {}),
            id=self.id,
            stage=session.staging.id if session.staging else None,
        )
        session.trail.ended(
            result, self._line, streamed or (stdout, stderr), self.call.env, tripped
        )
        return result


def checked(result: Result[Output], call: Call, check: bool) -> Result[Output]:
    if check and result.exit_code != 0:
        reasons = "".join(f"; {reason}" for reason in (*result.denials, *result.warnings))
        name = os.fsdecode(call.argv[0])
        message = f"{name!r} failed with exit code {result.exit_code} ({result.status}){reasons}"
        raise CommandError(message, result)
    return result
