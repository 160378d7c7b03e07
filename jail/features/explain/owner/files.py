"""Whether the plan explains a file call's failure."""

import errno
import os
import shlex
from collections.abc import Iterable
from typing import Literal

from jail.features.network.plan import ssh_settings
from jail.plan import verdicts
from jail.plan.plan import Plan
from jail.plan.remedy import Remedies
from jail.plan.rules import Access, decide, within
from jail.protocol.trace import TracedCall
from jail.reasons import Reason
from jail.result import Denial

MOST_DENIALS = 100
_MOST_CALLS = 5000


class Refusals:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._remedies = plan, Remedies(plan)

    def of(self, call: TracedCall) -> Denial | None:
        """None if the call would have failed outside the jail too, or did not fail."""
        inside = verdicts.locate(self._plan, call.path)[0]
        if within(inside, "/proc") or within(inside, ssh_settings.DIRECTORY):  # The jail's own.
            return None
        if call.action == "exec" and call.errno != errno.ENOENT:
            return self.program(call.path)
        if call.errno == errno.EBUSY and (denial := self._held_in_place(inside)):
            return denial
        action = self.access_for(call)
        rule = decide(self._plan.rules, inside)
        if rule and rule.access == Access.PRIVATE:
            # The jail's own /tmp and home have none of the host's files, which may be the cause.
            is_refused = call.errno in (errno.ENOENT, errno.EROFS)
            why, reason = verdicts.NOT_GRANTED, Reason.NOT_GRANTED
        else:
            verdict = verdicts.file_rule(self._plan, action, inside)
            if verdict.allowed and (call.action, call.errno) == ("remove", errno.EROFS):
                verdict = verdicts.file_rule(self._plan, action, os.path.dirname(inside))
            is_refused = not verdict.allowed and (
                call.errno != 0 or verdict.reason == Reason.HIDDEN
            )
            why, reason = verdict.rule, verdict.reason or Reason.NOT_GRANTED
        if not is_refused or not self._host_differs(call, inside):
            return None
        if reason == Reason.NEVER:
            return Denial("file", inside, f"{action}: {why}", "it cannot be granted", reason)
        remedy = self._remedies.for_path("remove" if call.action == "remove" else action, inside)
        return Denial("file", inside, f"cannot {action}: {why}", remedy.advice, reason, remedy.fix)

    def _held_in_place(self, inside: str) -> Denial | None:
        """Neither a secret file's cover nor a directory above it can be renamed or removed."""
        covers = (rule for rule in self._plan.rules.values() if rule.access == Access.BLANK)
        secrets = [rule.origin for rule in covers if rule.origin and within(rule.path, inside)]
        if not secrets:
            return None
        rule = f"cannot move or remove: {secrets[0]} is hidden, and stays in place"
        option = f"--write {shlex.quote(secrets[0])}"
        advice = f"do this outside the jail; or, to give that file away, add {option}"
        return Denial("file", inside, rule, advice, Reason.HIDDEN)

    def access_for(self, call: TracedCall) -> Literal["read", "write"]:
        """To connect to a socket is to write to it."""
        is_socket = self._remedies.is_socket(verdicts.locate(self._plan, call.path)[0])
        return "read" if call.action in ("read", "exec") and not is_socket else "write"

    def is_brought_in(self, call: TracedCall) -> bool:
        """Whether a program only looked for settings that jail hands it in another way."""
        plan, path = self._plan, self._remedies.on_host(call.path)
        brought = [f"{plan.host.home}/.ssh", "/etc/ssh"] if plan.profile.ssh_agent else []
        if "git" in plan.profile.settings:
            brought.append(f"{plan.host.home}/.gitconfig")
            brought += (f"{plan.host.config_home}/git", f"{plan.host.home}/.config/git")
        return call.action == "read" and any(within(path, each) for each in brought)

    def _host_differs(self, call: TracedCall, inside: str) -> bool:
        if call.errno == errno.EROFS or self._remedies.host_has(inside):
            return True
        creates = call.action in ("write", "make")
        return creates and self._remedies.host_has(os.path.dirname(inside))

    def program(self, name: str, search: str | None = None) -> Denial | None:
        verdict = verdicts.execution(self._plan, name, search)
        if verdict.reason is None or not (verdict.fix or verdict.reason.is_policy):
            return None
        return Denial(
            "exec", verdict.target, verdict.rule, verdict.hint, Reason.NOT_GRANTED, verdict.fix
        )


def refused(plan: Plan, calls: Iterable[TracedCall]) -> tuple[list[Denial], bool]:
    """The refusals among traced calls, and whether that is all of them.

    A command usually stops soon after the refusal that matters, so the last ones are kept.
    """
    refusals, found = Refusals(plan), dict[Denial, None]()
    for count, call in enumerate(reversed(dict.fromkeys(calls))):
        if count == _MOST_CALLS or len(found) == MOST_DENIALS:
            return list(reversed(found)), False
        if not refusals.is_brought_in(call) and (denial := refusals.of(call)):
            found[denial] = None
    return list(reversed(found)), True
