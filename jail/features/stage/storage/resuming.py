"""Making a stored stage ready for another jail.

The stage begins anew: the next jail sees the host's files as they are now, so only later edits can
conflict with its work. What conflicts already is carried over, since the stage hides the host's
version of it.
"""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from typing import Any

from jail.errors import StageError
from jail.features.stage.storage import census, old_git, store
from jail.features.stage.storage.baseline import Carried
from jail.features.stage.storage.changes import Change, Comparison
from jail.features.stage.storage.store import Stored
from jail.linux.tree import Tree, is_whiteout, kind_of
from jail.plan.plan import Plan
from jail.plan.rules import ancestors, within
from jail.protocol.spec import Step, StepKind


def find(plan: Plan, wanted: str) -> Stored:
    """`wanted` is an id, or "last" for the stage that this workspace used last."""
    if wanted == "last":
        ours = [s for s in store.stored(plan.host.state_dir) if s.workspace == plan.workspace]
        ours = [stage for stage in ours if not stage.is_spare]
        if not ours:
            raise StageError(
                f"there is no stage to resume for {plan.workspace}; begin one with --stage"
            )
        return max(ours, key=lambda stage: stage.facts["began_ns"])
    stage = Stored(plan.host.state_dir, wanted)
    if stage.workspace != plan.workspace:
        raise StageError(
            f"stage {stage.id} belongs to another workspace; resume it with -w {stage.workspace}"
        )
    return stage


def begin_again(stage: Stored, plan: Plan, fresh: dict[str, Any]) -> None:
    """Call with the lock held and no apply unfinished. `fresh` are the facts of a new stage."""
    _check_owner(stage, plan)
    trees = Comparison(stage, locked=True)
    changes = trees.changes()
    files = _files(trees.staged, "", trees.new_repositories)
    unchanged = set(files).difference(c.path for c in changes)
    for path in droppable(trees.staged, unchanged):
        with contextlib.suppress(OSError), trees.staged.parent(path) as (directory, name):
            os.unlink(name, dir_fd=directory)
    carried = {c.path: kind for c in changes if (kind := _carried(c, trees))}
    carried |= {path: Carried.CONFLICT for path in unchanged if _hides_an_edit(path, trees)}
    for step in plan.spec.steps:
        _check_mount(stage, trees.staged, plan, step)
    old = stage.facts
    facts = fresh | {
        "version": store.VERSION,
        "created_ns": stage.created_ns,
        "who": old["who"] or fresh["who"],
        "executed": list(dict.fromkeys([*old["executed"], *fresh["executed"]])),
        "carried": carried,
        "command": old.get("command"),
        "has_git_files": old.get("has_git_files", False),
    }
    trees.bases.keep_only([path for path in carried if carried[path] != Carried.PRESENT])
    for path, mode in sorted(old.get("modes", {}).items(), reverse=True):  # Deepest first.
        with contextlib.suppress(FileNotFoundError):
            trees.staged.chmod(path, stat.S_IMODE(mode))
    stage.clear_volatile_mark()
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{stage.directory}/{census.FILE}")
    stage.write("stage.json", facts)
    stage.facts = facts


def _check_owner(stage: Stored, plan: Plan) -> None:
    uid = plan.spec.account[0] if plan.spec.account else os.geteuid()
    if (owner := os.lstat(stage.upper).st_uid) != uid:
        raise StageError(
            f"stage {stage.id} was written as user {owner}; resume it with the same --user as then"
        )


def _carried(change: Change, trees: Comparison) -> Carried | None:
    if not change.conflict and not change.merged:
        is_hosts_file = change.action == "changed" and change.kind != "directory"
        return Carried.PRESENT if is_hosts_file else None
    if trees.baseline.is_new_on_host(change.path) and not old_git.repository_of(change.path):
        return Carried.CLASH
    return Carried.CONFLICT


def _hides_an_edit(path: str, trees: Comparison) -> bool:
    """A file that says nothing new, could not be dropped, and is out of date."""
    if not trees.staged.stat(path) or trees.same_content(path):
        return False
    return trees.baseline.has_changed(path)


def _files(staged: Tree, directory: str, left_out: list[str]) -> Iterator[str]:
    for name in staged.names(directory):
        path = os.path.join(directory, name)
        if path in left_out:
            continue
        if staged.kind(path) == "directory":
            yield from _files(staged, path, left_out)
        else:
            yield path


def droppable(staged: Tree, unchanged: Iterable[str]) -> Iterator[str]:
    """The files that can leave the stage, so that a later jail sees the host's.

    In a directory that the command made anew nothing of the host's shows, so there they stay.
    If one stays, a later edit by the host is a conflict.
    """
    for path in unchanged:
        with contextlib.suppress(OSError):
            is_alone = any(staged.is_opaque(above) for above in ancestors(path))
            if not is_alone and staged.kind(path) != "directory":
                yield path


def _check_mount(stage: Stored, staged: Tree, plan: Plan, step: Step) -> None:
    """The plan was made from the host's files, but this step's mount lands on the staged ones."""
    paths = set()
    if step.kind != StepKind.OVERLAY and within(step.target, plan.spec.cwd):
        paths.add(os.path.relpath(step.target, plan.spec.cwd))
    if step.kind == StepKind.BIND and within(step.source, plan.workspace):
        paths.add(os.path.relpath(step.source, plan.workspace))
    rule = plan.rules.get(step.target)
    for path in paths - {"."}:
        if what := _obstacle(staged, Tree(plan.workspace), path, bool(rule and rule.code)):
            if rule and rule.pinned:  # Only for the sake of something in it.
                below = (r for r in plan.rules.values() if within(r.path, rule.path))
                cause = next((each for each in below if not each.pinned), rule)
                path += cause.path.removeprefix(rule.path)
            raise StageError(
                f"cannot resume stage {stage.id}: this jail hides, protects or grants {path}, and "
                f"the stage has {what}. Review it with `jail diff {stage.id}`, then apply or "
                "discard it and begin a new stage"
            )


def _obstacle(staged: Tree, host: Tree, path: str, is_program: bool) -> str | None:
    """What the stage has done to `path`, if that leaves no place for the planned mount."""
    hides_host = False
    for part in reversed((path, *ancestors(path))):
        new, old = staged.stat(part), host.stat(part)
        if new is None:
            return f"deleted {part}" if hides_host and old else None
        if is_whiteout(new):
            return f"deleted {part}"
        if old and kind_of(new) != kind_of(old):
            return f"replaced {part} with a {kind_of(new)}".replace("a special", "a special file")
        if kind_of(new) == "directory":
            hides_host = hides_host or staged.is_opaque(part)
        elif new.st_nlink > 1:
            return f"given {part} a second name"
        elif is_program:
            return f"changed the program {part}"
    return None
