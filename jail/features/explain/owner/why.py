"""Which rule of a plan decides an action."""

import os
import shlex

from jail.errors import ProfileError
from jail.plan import verdicts
from jail.plan.plan import Plan
from jail.plan.rules import decide, within
from jail.policy.executed import WORK_TREES
from jail.policy.set_aside import SUFFIX, WHY_HIDDEN
from jail.reasons import Reason
from jail.result import Verdict


def deciding_rule(plan: Plan, action: str, target: str) -> Verdict:
    if action in ("connect", "request"):
        from jail.features.explain.owner import why_network  # It is slow to load.

        return (why_network.connection if action == "connect" else why_network.request)(
            plan, target
        )
    if action == "exec":
        return verdicts.execution(plan, target)
    if action in ("read", "write"):
        verdict = verdicts.file_access(plan, action, target)
        if verdict.allowed and (renamed := _hidden_under_new_name(plan, verdict.target)):
            hint = f"grant it with --{action} {shlex.quote(renamed)}"
            return Verdict(False, verdict.target, WHY_HIDDEN, hint, Reason.HIDDEN)
        if action == "write" and verdict.allowed and (fate := _fate_of(plan, verdict.target)):
            return verdict._replace(rule=f"{verdict.rule}; {fate}")
        return verdict
    raise ProfileError(f"action: {action!r} is not read, write, exec, connect or request")


def _hidden_under_new_name(plan: Plan, path: str) -> str | None:
    """The host's path of it, or of a directory above it."""
    if SUFFIX not in path or (rule := decide(plan.rules, path)) is None:
        return None
    from jail.features.covers.owner import renamed

    hidden = filter(os.path.lexists, renamed.find(plan).renamed)
    return min((each for each in hidden if within(rule.host_path(path), each)), default=None)


def _fate_of(plan: Plan, path: str) -> str | None:
    """What becomes of a write that does not go straight to the host's file."""
    from jail.features.git.plan.planning import PlannedGit

    rule, git = decide(plan.rules, path), plan.facts.get(PlannedGit)
    if git is None or rule is None or not rule.from_host:
        return None
    path = rule.host_path(path)
    is_in_held = any(within(path, each) for given in git.setups for each in given.held)
    if is_in_held and f"/{WORK_TREES}/" not in path:
        return "changes there are held for your review"
    return "the jail writes to a private copy of the repository" if "/.git/" in path else None
