"""From the launcher's report to a status, an exit code and the reasons for them."""

import errno
import os
import shlex
import signal
from collections.abc import Mapping
from typing import Any, NamedTuple

from jail.plan.plan import Plan
from jail.policy import schema
from jail.result import Denial, Status

_OPTIONS = ("timeout", "memory", "cpus", "processes")
_FORKS = ("clone", "fork", "vfork")
_JAIL_ENDED = "the jail ended while the command was running"


class Ending(NamedTuple):
    status: Status
    exit_code: int
    denials: list[Denial]
    warnings: list[str]


def _limit(plan: Plan, name: str, timeout: float | None = None) -> Denial:
    value = timeout if name == "timeout" else getattr(plan.spec.limits, name)
    where = f"--{name}" if name in _OPTIONS else f"limits.{name} in the profile"
    if value is None:
        return Denial("limit", name, "a limit of the host was reached", "free some, and try again")
    shown = schema.KEYS[f"limits.{name}"].show(value)
    return Denial("limit", name, f"the limit of {shown} was reached", f"raise it with {where}")


def syscall(plan: Plan, name: str) -> Denial:
    from jail.policy.syscalls import groups

    if name in plan.profile.deny_syscalls:
        return Denial("syscall", name, "listed in syscalls.deny", "remove it from that list")
    if name in _FORKS and not plan.profile.spawn:
        rule = f"profile {plan.profile.name} allows no child processes"
        return Denial("syscall", name, rule, "set exec.spawn = true, or use -p review or -p dev")
    if name in groups()["guard"]:
        return Denial("syscall", name, "these arguments are refused", "they cannot be granted")
    hint = f'allow it with syscalls.allow = ["{name}"] in a profile'
    return Denial("syscall", name, "not in the syscall allowlist", hint)


def is_grave(denial: Denial) -> bool:
    """Ordinary programs do try to fork, or to open an odd socket."""
    return denial.target not in (*_FORKS, "socket")


def ended(plan: Plan, name: str, timeout: float | None, report: Mapping[str, Any]) -> Ending:
    code, limit = os.waitstatus_to_exitcode(report["status"]), report["ended_by"]
    met = [*filter(None, [limit]), *report["limits_met"]]
    if code in (-signal.SIGXFSZ, 128 + signal.SIGXFSZ) and plan.profile.file_size:
        met.append("file_size")
    denials = [_limit(plan, each, timeout) for each in dict.fromkeys(met)]
    denials += (syscall(plan, call) for call in report["refused"])
    if limit in ("timeout", "memory"):
        return Ending(limit, 124 if limit == "timeout" else 137, denials, [])
    warnings = []
    if code == 128 and plan.outer_repository and os.path.basename(name) in ("git", "sh", "bash"):
        top = shlex.quote(plan.outer_repository)
        warnings.append(
            f"the workspace is a subdirectory of the git repository {top}, and the rest is not in "
            f"the jail; to use git, make the repository the workspace: --workspace {top}"
        )
    if code < 0:
        return Ending("signaled", 128 - code, denials, warnings)
    return Ending("exited", code, denials, warnings)


def lost(plan: Plan, timeout: float | None) -> Ending:
    """The jail went away under the command. `timeout` is given if that had already passed."""
    if timeout:
        return Ending("timeout", 124, [_limit(plan, "timeout", timeout)], [])
    return Ending("signaled", 137, [], [_JAIL_ENDED])


def starved(plan: Plan) -> Ending:
    return Ending("memory", 137, [_limit(plan, "memory")], [_JAIL_ENDED])


def unstarted(plan: Plan, name: str, cwd: str, env: Mapping[str, str], code: int) -> Ending:
    from jail.plan import explain

    if code in (errno.EAGAIN, errno.ENOMEM):
        limit = "processes" if code == errno.EAGAIN else "memory"
        return Ending("denied", 126, [_limit(plan, limit)], [])
    given = os.path.join(cwd, name) if "/" in name and cwd != plan.spec.cwd else name
    verdict = explain.execution(plan, given, env.get("PATH"))
    if verdict.rule == "not found" and plan.profile.allow_exec is not None and code == errno.EACCES:
        verdict = explain.unlisted(plan, name, given)  # In the jail's /tmp, which we cannot see.
    elif code == errno.ENOENT and (verdict.allowed or verdict.rule == "not found"):
        hint = "its loader is not in the jail" if verdict.allowed else verdict.hint
        return Ending("not_found", 127, [], [f"{name}: not found" + f"; {hint}" * bool(hint)])
    elif verdict.allowed or verdict.rule == "not found":
        hint = "start a script with a #! line" if code == errno.ENOEXEC else "it cannot be started"
        verdict = explain.Verdict(False, name, os.strerror(code), hint)
    return Ending("denied", 126, [Denial("exec", verdict.target, verdict.rule, verdict.hint)], [])
