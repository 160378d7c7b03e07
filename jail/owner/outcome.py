"""From the launcher's report to a status, an exit code and the reasons for them."""

from __future__ import annotations

import errno
import os
import signal
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jail.plan.plan import Plan
from jail.policy import schema, syscalls
from jail.protocol.launcher import Exited, JailEnded, Limit
from jail.reasons import Reason

if TYPE_CHECKING:
    # A command that succeeds needs none of these dataclasses, which are slow to load.
    from jail.result import Denial, Hint, Status

_FORKS = ("clone", "fork", "vfork")
_LIMIT_OF_ERROR: dict[int, Limit] = {
    errno.EAGAIN: "processes",
    errno.ENOMEM: "memory",
    errno.EMFILE: "open_files",
}


class Ending(NamedTuple):
    status: Status
    exit_code: int
    denials: Sequence[Denial] = ()
    warnings: Sequence[str] = ()
    aborted: bool = False
    cpu_time: float | None = None
    peak_memory: int | None = None
    hints: Sequence[Hint] = ()  # Those that `warnings` has put into words.


def _limit(plan: Plan, name: str, timeout: float | None = None) -> Denial:
    from jail.result import Denial

    value = timeout if name == "timeout" else getattr(plan.spec.limits, name)
    where = "--" + name.replace("_", "-")
    if value is None:
        rule, hint = "a limit of the host was reached", "free some, and try again"
        return Denial("limit", name, rule, hint, Reason.LIMIT)
    show = schema.KEYS[f"limits.{name}"].show
    rule, fix = f"the limit of {show(value)} was reached", (where, str(show(value * 2)))
    return Denial("limit", name, rule, f"raise it with {where}", Reason.LIMIT, fix)


def syscall(plan: Plan, name: str) -> Denial:
    from jail.result import Denial

    if name in plan.profile.deny_syscalls:
        hint = "remove it from that list"
        return Denial("syscall", name, "listed in syscalls.deny", hint, Reason.DENIED)
    if name in _FORKS and not plan.profile.spawn:
        rule = f"profile {plan.profile.name} allows no child processes"
        hint = "set exec.spawn = true, or use -p review or -p dev"
        return Denial("syscall", name, rule, hint, Reason.NO_SPAWN)
    if name in syscalls.groups()["guard"]:
        hint = "they cannot be granted"
        return Denial("syscall", name, "these arguments are refused", hint, Reason.NEVER)
    if name in syscalls.PRIVILEGED:
        rule = "it needs privileges, which no jail has"
        return Denial("syscall", name, rule, "it cannot be granted", Reason.NEVER)
    rule, hint = "not in the syscall allowlist", f"allow it with --allow-syscall {name}"
    if name in syscalls.KEYRING:
        risk = "the command could then read the keys of your session"
        return Denial("syscall", name, rule, f"warning: {risk}. If you accept that, {hint}")
    return Denial("syscall", name, rule, hint, fix=("--allow-syscall", name))


def raises_alert(denial: Denial) -> bool:
    """Ordinary programs do try to fork, or to open an odd socket."""
    return denial.target not in (*_FORKS, "socket")


def exited(plan: Plan, timeout: float | None, report: Exited) -> Ending:
    code = os.waitstatus_to_exitcode(report.wait_status)
    met = [report.ended_by, *report.limits_met] if report.ended_by else list(report.limits_met)
    wrote_too_much = code in (-signal.SIGXFSZ, 128 + signal.SIGXFSZ)
    if wrote_too_much and plan.profile.file_size and "disk" not in met:
        met.append("file_size")
    denials = [_limit(plan, each, timeout) for each in dict.fromkeys(met)]
    denials += (syscall(plan, call) for call in report.refused)
    ending = Ending("exited", code, denials, (), False, report.cpu_time, report.peak_memory)
    if report.ended_by == "timeout":
        return ending._replace(status="timeout", exit_code=124)
    if report.ended_by == "memory":
        return ending._replace(status="memory", exit_code=137)
    if report.ended_by == "disk":  # Even if it finished before it could be killed.
        return ending._replace(status="signaled", exit_code=137)
    if code < 0:
        return ending._replace(status="signaled", exit_code=128 - code)
    return ending


def aborted(plan: Plan, end: JailEnded, timeout: float | None) -> Ending:
    """The jail went away under the command. `timeout` is given if that is why."""
    warnings = [f"the jail ended while the command was running: {end.cause}"]
    if timeout:
        return Ending("timeout", 124, [_limit(plan, "timeout", timeout)], warnings, aborted=True)
    if end.out_of_memory:
        return Ending("memory", 137, [_limit(plan, "memory")], warnings, aborted=True)
    return Ending("signaled", 137, [], warnings, aborted=True)


def not_spawned(plan: Plan, name: str, cwd: str, env: Mapping[str, str], code: int) -> Ending:
    from jail.plan import verdicts
    from jail.result import Denial, Hint, Verdict

    if limit := _LIMIT_OF_ERROR.get(code):
        return Ending("denied", 126, [_limit(plan, limit)])
    given = os.path.join(cwd, name) if "/" in name and cwd != plan.start_directory else name
    verdict = verdicts.execution(plan, given, env.get("PATH"))
    is_missing = verdict.reason == Reason.NOT_FOUND
    if is_missing and plan.profile.allow_exec is not None and code == errno.EACCES:
        verdict = verdicts.unlisted(plan, name, given)  # In the jail's /tmp, which we cannot see.
    elif code == errno.ENOENT and (verdict.allowed or is_missing):
        hint = "its loader is not in the jail" if verdict.allowed else verdict.hint
        warning = f"{name}: not found; {hint}" if hint else f"{name}: not found"
        hints = [Hint("exec", name, verdict.rule, hint, verdict.fix)] if verdict.fix else []
        return Ending("not_found", 127, [], [warning], hints=hints)
    elif verdict.allowed or is_missing:
        hint = "start a script with a #! line" if code == errno.ENOEXEC else "it cannot be started"
        verdict = Verdict(False, name, os.strerror(code), hint, Reason.NOT_RUNNABLE)
    assert verdict.reason is not None
    denial = Denial("exec", verdict.target, verdict.rule, verdict.hint, verdict.reason, verdict.fix)
    return Ending("denied", 126, [denial])


def notes(ending: Ending, warnings: list[str]) -> list[str]:
    """What alerts have not said. Programs try much in passing, so a success needs no excuse."""
    notes: list[str] = []
    if ending.exit_code != 0:
        notes += (str(d) for d in ending.denials if d.kind != "syscall" or not raises_alert(d))
    else:
        notes += (str(d) for d in ending.denials if d.kind in ("file", "exec"))  # For --explain.
    notes += (f"warning: {warning}" for warning in warnings)
    prefix = "" if ending.status == "not_found" else "warning: "
    return notes + [prefix + warning for warning in ending.warnings]
