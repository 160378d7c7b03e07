"""Which changes to a git repository must arrive together, and under which of git's locks."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from jail.features.stage.api import reasons
from jail.features.stage.storage import git_index
from jail.features.stage.storage.change import Change
from jail.features.stage.storage.changes import Comparison
from jail.features.stage.storage.git_state import Role
from jail.features.stage.storage.tree import kind_of
from jail.plan.rules import ancestors

_LOCKED = ("index", "HEAD", "packed-refs", "shallow", "config", "reftable/tables.list")


@dataclass
class _Repository:
    objects: set[Change] = field(default_factory=set)  # New ones.
    pruned: set[Change] = field(default_factory=set)  # Objects that are deleted.
    state: set[Change] = field(default_factory=set)
    tracked: set[Change] = field(default_factory=set)  # Work tree changes that the index records.
    is_new: bool = False
    has_moved_on: bool = False  # The host has changed its refs.


class Repositories:
    def __init__(self, trees: Comparison, changes: list[Change], began_ns: int) -> None:
        self._trees, self._began = trees, began_ns
        self._all: dict[str, _Repository] = {}
        self._done: set[tuple[str, str]] = set()
        self._member_of: dict[Change, str] = {}
        outside = []
        for change in changes:
            if where := trees.git.locate(change.path):
                self._add(change, where.repository, where.role)
            elif change.kind != "directory":
                outside.append(change)
        self._add_work_trees(outside)
        for path, repository in self._all.items():
            repository.is_new = trees.host.stat(os.path.join(path, "HEAD")) is None
            if repository.pruned:
                repository.has_moved_on = self._has_moved_on(path)

    def _add(self, change: Change, path: str, role: Role) -> None:
        repository = self._all.setdefault(path, _Repository())
        self._member_of[change] = path
        if change.kind == "directory" and change.action == "changed":
            return
        if role is Role.STATE:
            repository.state.add(change)
        elif role is Role.OBJECT and change.action == "deleted":
            repository.pruned.add(change)
        elif role is Role.OBJECT:
            repository.objects.add(change)

    def _add_work_trees(self, changes: list[Change]) -> None:
        recorded = {
            os.path.dirname(path): self._recorded(path)
            for path, repository in self._all.items()
            if repository.state and os.path.basename(path) == ".git"
        }
        for change in changes:
            top = next((p for p in (*ancestors(change.path), "") if p in recorded), None)
            if top is None:
                continue
            names = recorded[top]
            if names is None or change.path[len(top) :].lstrip("/") in names:
                self._member_of[change] = os.path.join(top, ".git")
                self._all[self._member_of[change]].tracked.add(change)

    def _recorded(self, path: str) -> set[str] | None:
        """The files whose index entries the stage changes. None if that may be any."""
        indexes = {c.path for c in self._all[path].state if c.path.endswith("/index")}
        if not indexes:
            return set()
        if indexes != {f"{path}/index"}:  # A submodule's or a worktree's.
            return None
        host = git_index.at(self._trees.host, f"{path}/index")
        if host is None:
            return None
        staged = git_index.at(self._trees.staged, f"{path}/index")
        if staged is None:
            return None
        return {name for name, _ in staged.items() ^ host.items()}

    def _has_moved_on(self, path: str) -> bool:
        """Whether the host has written a ref, which may need an object that the jail pruned."""
        waiting = [os.path.join(path, name) for name in ("refs", "packed-refs", "HEAD")]
        while waiting:
            name = waiting.pop()
            found = self._trees.host.stat(name)
            if found and kind_of(found) == "directory":
                waiting += [f"{name}/{below}" for below in self._trees.host.names(name)]
            elif found and found.st_mtime_ns > self._began and not self._trees.same_content(name):
                return True
        return False

    def objections(self) -> Iterator[tuple[Change, str]]:
        for repository in self._all.values():
            if repository.has_moved_on:
                for change in repository.pruned:
                    yield change, "the host has changed the repository's refs, which may need it"

    def held_by(self, left: Change, why: str) -> Iterator[tuple[Change, str]]:
        """What cannot be applied without `left`. Each group is given once."""
        path = self._member_of.get(left)
        if path is None:
            return
        repository = self._all[path]
        if repository.is_new and isinstance(why, reasons.ByRule):
            return
        groups = {}
        if left in repository.objects or left in repository.state or left in repository.tracked:
            groups["state"] = repository.state
            groups["pruned"] = repository.pruned
        # Files alone can be asked for. To git they are then edits like any other.
        if left in repository.state and not isinstance(why, reasons.Unselected):
            groups["tracked"] = repository.tracked
        reason = f"held back with {left.path}, to keep the repository consistent"
        for name, group in groups.items():
            if (path, name) not in self._done:
                self._done.add((path, name))
                yield from ((change, reason) for change in group)

    def locks(self, changes: list[Change]) -> dict[str, list[Change]]:
        """The files whose `.lock` git would take, each with the changes that need it."""
        locks: dict[str, list[Change]] = {}
        for change in changes:
            where = self._trees.git.locate(change.path) if change.kind == "file" else None
            if where and (where.name in _LOCKED or where.name.startswith("refs/")):
                paths = {change.path}
                if where.role is Role.STATE:
                    paths.update(where.beside(name) for name in ("index", "HEAD", "packed-refs"))
                for path in paths:
                    locks.setdefault(path, []).append(change)
        return locks
