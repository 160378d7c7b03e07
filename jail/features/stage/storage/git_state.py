"""Telling real conflicts in a git directory from git's housekeeping.

`git status` rewrites the index, and `git gc` rewrites reflogs and packs refs and objects. Neither
changes what the repository says. But a packed ref can hide a commit that the host made.
"""

import dataclasses
import enum
import os
import re
from typing import NamedTuple

from jail.features.stage.storage import git_index
from jail.features.stage.storage.baseline import Baseline
from jail.features.stage.storage.change import Change
from jail.features.stage.storage.store import Stored
from jail.features.stage.storage.tree import Tree
from jail.plan.rules import ancestors

_MAX_TEXT = 64 << 20
_OBJECT = re.compile(r"(lfs/)?objects(/(?!info(/|$)).*)?", re.DOTALL)
_STATE = re.compile(
    r"(refs|logs|reftable|rebase-merge|rebase-apply|sequencer)(/.*)?|index|sharedindex\..*"
    r"|packed-refs|shallow|HEAD|MERGE_.*|(CHERRY_PICK|REVERT|REBASE)_HEAD|BISECT_.*",
    re.DOTALL,
)


class Role(enum.Enum):
    OBJECT = enum.auto()
    STATE = enum.auto()  # Refs, their logs, HEAD, the index, and an operation in progress.
    OTHER = enum.auto()


class GitPath(NamedTuple):
    repository: str  # The outermost git directory. Those of submodules and worktrees lie in it.
    directory: str  # The nearest git directory.
    name: str  # From there.

    @property
    def role(self) -> Role:
        if _OBJECT.fullmatch(self.name):
            return Role.OBJECT
        return Role.STATE if _STATE.fullmatch(self.name) else Role.OTHER

    def beside(self, name: str) -> str:
        return os.path.join(self.directory, name)


class GitState:
    def __init__(self, stage: Stored, staged: Tree, host: Tree, baseline: Baseline) -> None:
        self._stage, self._staged, self._host, self._baseline = stage, staged, host, baseline
        self._is_git: dict[str, bool] = {}
        self._packed: dict[str, dict[bytes, bytes] | None] = {}

    def locate(self, path: str) -> GitPath | None:
        """None for a path that is in no git directory."""
        found = [above for above in (*ancestors(path), "") if self._is_git_directory(above)]
        if not found:
            return None
        return GitPath(found[-1], found[0], path[len(found[0]) :].lstrip("/"))

    def _is_git_directory(self, path: str) -> bool:
        def has(name: str) -> bool:
            try:
                return any(t.stat(os.path.join(path, name)) for t in (self._staged, self._host))
            except OSError:
                return False

        if path not in self._is_git:
            named = os.path.basename(path) == ".git"
            self._is_git[path] = named or (has("HEAD") and (has("objects") or has("commondir")))
        return self._is_git[path]

    def review(self, changes: list[Change]) -> list[Change]:
        """Corrects `conflict`, and drops the changes that say nothing."""
        reviewed = []
        for change in changes:
            where = self.locate(change.path) if change.kind == "file" else None
            if where is None or self._baseline.is_in_replaced_directory(change.path):
                reviewed.append(change)
            elif not self._says_nothing(change, where):
                conflict = self._conflicts(change, where)
                reviewed.append(dataclasses.replace(change, conflict=conflict))
        return reviewed

    def _says_nothing(self, change: Change, where: GitPath) -> bool:
        if change.action == "deleted":
            return False
        if where.name.endswith(".lock") and not change.executed:  # From a git that was killed.
            return True
        if where.role is Role.OBJECT:  # The host has since stored the same object.
            return change.action == "changed" and change.conflict
        if where.name == "index" and change.action == "changed":
            staged = git_index.digest(git_index.at(self._staged, change.path))
            host = git_index.digest(git_index.at(self._host, change.path))
            if host and not change.conflict:
                self._stage.facts.setdefault("indexes", {}).setdefault(change.path, host)
            return staged is not None and staged in (host, self._first_index(change.path))
        return False

    def _first_index(self, path: str) -> str | None:
        """The digest of the index that the jail began with."""
        indexes: dict[str, str | None] = self._stage.facts.get("indexes", {})
        return indexes.get(path)

    def _conflicts(self, change: Change, where: GitPath) -> bool:
        if change.action == "deleted":
            return change.conflict
        if where.role is Role.OBJECT:
            return False
        if where.name == "index":
            if self._baseline.has_changed(where.beside("HEAD")):  # It is for another branch now.
                return True
            if not change.conflict:
                return False
            host = git_index.digest(git_index.at(self._host, change.path))
            return host is None or host != self._first_index(change.path)
        if where.name.startswith("logs/") and change.conflict:
            return self._appended(change.path) is None
        if where.name.startswith("refs/"):
            return self._ref_conflicts(change, where)
        return change.conflict

    def _appended(self, log: str) -> list[bytes] | None:
        """The entries that the jail added to a reflog. None unless it also has all the host's."""
        host, staged = self._host.read(log, _MAX_TEXT), self._staged.read(log, _MAX_TEXT)
        if host is None or staged is None:
            return None
        theirs, ours = host.splitlines(), staged.splitlines()
        if not theirs or not set(theirs) <= set(ours):
            return None
        return ours[len(ours) - ours[::-1].index(theirs[-1]) :]

    def _ref_conflicts(self, change: Change, where: GitPath) -> bool:
        repacked = self._baseline.has_changed(where.beside("packed-refs"))
        if change.action == "changed" or not repacked:
            return change.conflict
        packed = self._packed_refs(where.beside("packed-refs"))
        if packed is None:
            return True
        log = where.beside(f"logs/{where.name}")
        value = packed.get(os.fsencode(where.name))
        if value is None:
            return change.conflict
        appended = self._appended(log)  # Each entry starts with the value that it replaced.
        return not appended or appended[0].partition(b" ")[0] != value

    def _packed_refs(self, path: str) -> dict[bytes, bytes] | None:
        if path not in self._packed:
            text = self._host.read(path, _MAX_TEXT)
            self._packed[path] = None
            if text is not None:
                lines = (line.partition(b" ") for line in text.splitlines())
                self._packed[path] = {name: value for value, _, name in lines}
        return self._packed[path]
