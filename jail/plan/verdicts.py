"""Which rule of a plan decides an action, in words."""

import os
import shlex
import stat

from jail.plan import elf, remedy
from jail.plan.draft import Draft
from jail.plan.host import Host, walk
from jail.plan.plan import Plan
from jail.plan.rules import Access, Code, decide, within
from jail.protocol.spec import StepKind
from jail.reasons import Reason
from jail.result import Verdict

NOT_GRANTED = "nothing grants it, so the jail does not have it"


def on_host(plan: Plan, path: str) -> str | None:
    rule = decide(plan.rules, path)
    return rule.host_path(path) if rule and rule.from_host else None


def locate(plan: Plan, given: str) -> tuple[str, int]:
    """Follow a path as a command in the jail would. Returns where it ends and the mode there."""
    if plan.other_root:
        return plan.other_root.locate(plan, given)
    if given == "~" or given.startswith("~/"):
        given = plan.host.home + given[1:]
    path = os.path.join(plan.spec.cwd, given)
    if plan.profile.mount_at and plan.profile.has_host_workspace and within(path, plan.workspace):
        path = plan.spec.cwd + path[len(plan.workspace) :]
    return follow(plan, path)


def follow(plan: Plan, path: str) -> tuple[str, int]:
    """As `locate`, for an absolute path exactly as a command has it."""
    if plan.other_root:
        return plan.other_root.locate(plan, path)
    links = {step.target: step.source for step in plan.spec.steps if step.kind == StepKind.LINK}
    made_files = (StepKind.FILE, StepKind.TRUST_BUNDLE, StepKind.JAVA_STORE)
    files = {step.target for step in plan.spec.steps if step.kind in made_files}
    words = plan.spec.bwrap
    links |= {words[i + 2]: words[i + 1] for i, word in enumerate(words) if word == "--symlink"}

    def mode_of(path: str) -> int:
        if real := on_host(plan, path):
            return os.lstat(real).st_mode if os.path.lexists(real) else 0
        if path in links:
            return stat.S_IFLNK
        return stat.S_IFREG if path in files else stat.S_IFDIR

    found = walk(path, mode_of, lambda p: links.get(p) or os.readlink(on_host(plan, p) or p))
    return found.path, found.mode if on_host(plan, found.path) else 0


def file_rule(plan: Plan, action: str, path: str) -> Verdict:
    """The verdict on a path that has been located, without a hint."""
    rule = decide(plan.rules, path)
    if plan.other_root and (verdict := plan.other_root.file_rule(plan, path)):
        return verdict
    is_copy = rule is not None and rule.path == path and rule.from_host
    if not is_copy and any(s.target == path and s.is_generated_file for s in plan.spec.steps):
        why = "a read-only stand-in that jail generates"
        if action == "read":
            return Verdict(True, path, why)
        return Verdict(False, path, why, "it cannot be granted", Reason.NEVER)
    if rule is None or (
        rule.access == Access.PRIVATE and os.path.lexists(path) and path != rule.path
    ):
        return Verdict(False, path, NOT_GRANTED, reason=Reason.NOT_GRANTED)
    if action == "write" and rule.access == Access.PRIVATE:
        # The directories that only hold a mount, as above a workspace in /tmp, are read-only.
        holders = (s.target for s in plan.spec.steps if s.kind == StepKind.EMPTY_DIRECTORY)
        if any(within(path, each) and within(each, rule.path) for each in holders):
            return Verdict(False, path, NOT_GRANTED, reason=Reason.NOT_GRANTED)
    if not rule.visible:
        return Verdict(False, path, f"hidden: {rule.why}", reason=Reason.HIDDEN)
    if action == "write" and rule.access == Access.READ:
        return Verdict(False, path, f"read-only: {rule.why}", reason=Reason.READ_ONLY)
    return Verdict(True, path, rule.why)


def file_access(plan: Plan, action: str, given: str) -> Verdict:
    verdict = file_rule(plan, action, locate(plan, given)[0])
    if verdict.allowed or verdict.reason == Reason.NEVER:
        return verdict
    advice, fix = remedy.Remedies(plan).for_path(action, verdict.target)
    return verdict._replace(hint=advice, fix=fix)


def programs_named(plan: Plan, name: str, search: str | None) -> list[tuple[str, int]]:
    """The path and mode of each regular file that a command of this name could mean."""
    directories = [""] if "/" in name else (search or plan.env["PATH"]).split(":")
    located = (locate(plan, os.path.join(directory, name)) for directory in directories)
    return [(path, mode) for path, mode in located if stat.S_ISREG(mode)]


def not_executable(path: str) -> Verdict:
    return Verdict(False, path, "not executable", "set its mode with chmod +x", Reason.NOT_RUNNABLE)


def execution(plan: Plan, name: str, search: str | None = None) -> Verdict:
    if plan.other_root:
        return plan.other_root.execution(plan, name, search)
    verdicts = [_runs(plan, name, path) for path, _ in programs_named(plan, name, search)]
    if verdicts:
        return next((verdict for verdict in verdicts if verdict.allowed), verdicts[0])
    host = Host()  # The plan's own would answer from memory, and grow with each question.
    entries = [plan.workspace] if "/" in name else host.search_path()
    outside = (os.path.join(entry, name) for entry in entries)
    path = next((path for path in outside if host.resolve(path).is_program), None)
    if path is None:
        return Verdict(False, name, "not found", "", Reason.NOT_FOUND)
    if plan.profile.allow_exec is not None:
        return unlisted(plan, name, host.resolve(path).path)
    advice, fix = remedy.for_program(plan, path, host.resolve(path))
    hint = f"the host has {path}; {advice}"
    return Verdict(False, name, "not found", hint, Reason.NOT_FOUND, fix)


def unlisted(plan: Plan, name: str, path: str) -> Verdict:
    rule = f"not in the program allowlist (exec.allow) of profile {plan.profile.name}"
    draft = Draft(Host(), plan.workspace, None)
    on_path = (draft.host.resolve(f"{entry}/{name}") for entry in draft.host.search_path())
    skipped = any(found.path == path and draft.earlier_tree(found) for found in on_path)
    if skipped and "/" not in name:  # A name is never looked up where an earlier jail could write.
        hint = f"run it by its path, with --allow-exec {shlex.quote(path)}"
        return Verdict(False, path, rule, hint, Reason.NOT_GRANTED)
    advice, fix = remedy.for_allowlist(plan, name, path)
    return Verdict(False, path, rule, advice, Reason.NOT_GRANTED, fix)


def _runs(plan: Plan, name: str, path: str, depth: int = 0) -> Verdict:
    rule = decide(plan.rules, path)
    assert rule is not None, "a regular file is found only below a rule"
    any_program = plan.profile.allow_exec is None
    if not any_program and (rule.code != Code.RUN or rule.origin in plan.loaders):
        return unlisted(plan, name, path)
    if not os.access(rule.host_path(path), os.X_OK):
        return not_executable(path)
    interpreter = elf.needs(Host(), rule.host_path(path)).interpreter
    if interpreter and depth < 4:
        real, mode = locate(plan, interpreter)
        if not stat.S_ISREG(mode):
            hint = f"its interpreter {interpreter} is missing"
            return Verdict(False, path, "not found", hint, Reason.NOT_FOUND)
        if not (inner := _runs(plan, interpreter, real, depth + 1)).allowed:
            return inner._replace(target=path, rule=f"its interpreter {real} is {inner.rule}")
    return Verdict(True, path, 'exec.allow = "any"' if any_program else rule.why)
