"""Which rule of a plan decides an action, in words."""

import os
import shlex
import stat

from jail.plan import elf
from jail.plan.draft import Draft
from jail.plan.host import Host, walk
from jail.plan.plan import Plan
from jail.plan.rules import Access, Code, Rank, Rule, decide, within
from jail.protocol.spec import StepKind
from jail.reasons import Reason
from jail.result import Verdict


def locate(plan: Plan, given: str) -> tuple[str, int]:
    """Follow a path as a command in the jail would. Returns where it ends and the mode there."""
    host = Host()  # The plan's own would answer from memory, and grow with each question.
    links = {step.target: step.source for step in plan.spec.steps if step.kind == StepKind.LINK}
    made_files = (StepKind.FILE, StepKind.TRUST_BUNDLE)
    files = {step.target for step in plan.spec.steps if step.kind in made_files}
    words = plan.spec.bwrap
    links |= {words[i + 2]: words[i + 1] for i, word in enumerate(words) if word == "--symlink"}

    def on_host(path: str) -> str | None:
        rule = decide(plan.rules, path)
        return rule.host_path(path) if rule and rule.from_host else None

    def mode_of(path: str) -> int:
        if real := on_host(path):
            return os.lstat(real).st_mode if os.path.lexists(real) else 0
        if path in links:
            return stat.S_IFLNK
        return stat.S_IFREG if path in files else stat.S_IFDIR

    if given == "~" or given.startswith("~/"):
        given = host.home + given[1:]
    path = os.path.join(plan.spec.cwd, given)
    if plan.profile.mount_at and within(path, plan.workspace):
        path = plan.spec.cwd + path[len(plan.workspace) :]
    found = walk(path, mode_of, lambda link: links.get(link) or os.readlink(on_host(link) or link))
    return found.path, found.mode if on_host(found.path) else 0


def file_access(plan: Plan, action: str, given: str) -> Verdict:
    path, _ = locate(plan, given)
    rule = decide(plan.rules, path)
    grant = f"grant it with --{action} {shlex.quote(path)}"
    if any(step.target == path and step.is_generated_file for step in plan.spec.steps):
        why = "a read-only stand-in that jail generates"
        if action == "read":
            return Verdict(True, path, why)
        return Verdict(False, path, why, "it cannot be granted", Reason.NEVER)
    if rule is None or (
        rule.access == Access.PRIVATE and os.path.lexists(path) and path != rule.path
    ):
        why = "nothing grants it, so the jail does not have it"
        return Verdict(False, path, why, grant, Reason.NOT_GRANTED)
    if not rule.visible:
        hint = _lift(plan, rule, path, grant)
        return Verdict(False, path, f"hidden: {rule.why}", hint, Reason.HIDDEN)
    if action == "write" and rule.access == Access.READ:
        hint = _lift(plan, rule, path, grant)
        return Verdict(False, path, f"read-only: {rule.why}", hint, Reason.READ_ONLY)
    return Verdict(True, path, rule.why)


def _lift(plan: Plan, rule: Rule, path: str, grant: str) -> str:
    states = [plan.host.resolve(directory).path for directory in plan.host.state_dirs]
    if rule.origin in states or within(path, "/proc"):
        return "it cannot be granted"
    return "remove that rule" if rule.path == path and rule.rank > Rank.WRITE else grant


def execution(plan: Plan, name: str, search: str | None = None) -> Verdict:
    directories = [""] if "/" in name else (search or plan.env["PATH"]).split(":")
    located = (locate(plan, os.path.join(directory, name)) for directory in directories)
    verdicts = [_runs(plan, name, path) for path, mode in located if stat.S_ISREG(mode)]
    if verdicts:
        return next((verdict for verdict in verdicts if verdict.allowed), verdicts[0])
    host = Host()
    entries = [plan.workspace] if "/" in name else host.search_path()
    outside = (host.resolve(os.path.join(entry, name)) for entry in entries)
    found = next((candidate.path for candidate in outside if candidate.is_program), None)
    if found is None:
        return Verdict(False, name, "not found", "", Reason.NOT_FOUND)
    if plan.profile.allow_exec is not None:
        return unlisted(plan, name, found)
    hint = f"grant it with --read {shlex.quote(os.path.dirname(found))}"
    return Verdict(False, name, "not found", f"the host has {found}; {hint}", Reason.NOT_FOUND)


def unlisted(plan: Plan, name: str, path: str) -> Verdict:
    rule = f"not in the program allowlist (exec.allow) of profile {plan.profile.name}"
    draft = Draft(Host(), plan.workspace, None)
    on_path = (draft.host.resolve(f"{entry}/{name}") for entry in draft.host.search_path())
    skipped = any(found.path == path and draft.earlier_tree(found) for found in on_path)
    if skipped and "/" not in name:  # A name is never looked up where an earlier jail could write.
        hint = f"run it by its path, with --allow-exec {shlex.quote(path)}"
    else:
        hint = f"allow it with --allow-exec {shlex.quote(name)}"
    return Verdict(False, path, rule, hint, Reason.NOT_GRANTED)


def _runs(plan: Plan, name: str, path: str, depth: int = 0) -> Verdict:
    rule = decide(plan.rules, path)
    assert rule is not None, "a regular file is found only below a rule"
    if plan.profile.allow_exec is not None and (
        rule.code != Code.RUN or rule.origin in plan.loaders
    ):
        return unlisted(plan, name, path)
    if not os.access(rule.host_path(path), os.X_OK):
        hint = "set its mode with chmod +x"
        return Verdict(False, path, "not executable", hint, Reason.NOT_RUNNABLE)
    interpreter = elf.needs(Host(), rule.host_path(path)).interpreter
    if interpreter and depth < 4:
        real, mode = locate(plan, interpreter)
        if not stat.S_ISREG(mode):
            hint = f"its interpreter {interpreter} is missing"
            return Verdict(False, path, "not found", hint, Reason.NOT_FOUND)
        if not (inner := _runs(plan, interpreter, real, depth + 1)).allowed:
            return inner._replace(target=path, rule=f"its interpreter {real} is {inner.rule}")
    return Verdict(
        True, path, 'exec.allow = "any"' if plan.profile.allow_exec is None else rule.why
    )
