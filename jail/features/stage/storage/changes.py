"""Reading an overlay's upper directory as a list of changes. Both trees may be hostile.

A deletion is a 0:0 character device, and a directory that was replaced carries an `opaque`
attribute. Only what changed is visited, and no link is followed in either tree.
"""

import contextlib
import dataclasses
import functools
import os
import stat
from collections.abc import Iterator
from typing import Literal

from jail.errors import StageError
from jail.features.git.storage import hosts_own, layout, vetting
from jail.features.git.storage.review import Review
from jail.features.git.storage.setup import Setup
from jail.features.stage.storage import bases, old_git, three_way
from jail.features.stage.storage.baseline import Baseline
from jail.features.stage.storage.bases import Bases
from jail.features.stage.storage.change import Change as Change
from jail.features.stage.storage.store import Stored
from jail.linux import content
from jail.linux.tree import Kind, Tree, is_whiteout, kind_of
from jail.policy import executed

MAX_DEPTH = 200


def temporary_prefix(stage: Stored) -> str:
    return f".jail-apply-{stage.id}"


def _lacking(found: os.stat_result) -> int:
    """The permissions that reading it needs and it has not."""
    return {"directory": 0o500, "file": 0o400}.get(kind_of(found), 0) & ~found.st_mode


class Comparison:
    """With `locked`, the jail has gone, so files that it made unreadable can be opened up."""

    def __init__(self, stage: Stored, *, locked: bool) -> None:
        self._stage, self.is_locked = stage, locked
        self.staged, self.host = Tree(os.path.realpath(stage.upper)), Tree(stage.facts["workspace"])
        self.bases = Bases(stage)
        self.baseline = Baseline(stage, self.host, self.bases)
        self.digests = content.Digests()
        self.merges: dict[str, bytes] = {}  # What `apply` would write for each merged file.
        self.new_repositories: list[str] = []  # Each `.git` that a command made. No `Change`.
        self._private = Setup.of(os.path.realpath(stage.git_store))

    @functools.cached_property
    def review(self) -> Review | None:
        """Its private repositories."""
        return self._private and Review(self._private, is_closed=self.is_locked)

    @functools.cached_property
    def hosts_setup(self) -> Setup:
        return hosts_own.setup_for(self._stage.workspace)

    def changes(self) -> list[Change]:
        """Those to files, in an order in which they can be applied."""
        self.merges, self.new_repositories = {}, []
        try:
            self._open_up("", os.lstat(self._stage.upper))
            if self.is_locked and self._stage.facts.pop("is_open", False):
                self.bases.note(self._stage.facts["began_ns"], was_killed=True)
            self.baseline.start()
            found = list(self._directory("", on_host=True, opaque=False))
            if self.is_locked:
                self.baseline.keep()
            said = (self.baseline.with_carried(c) for c in found if not self._says_nothing(c))
            return [change for each in said if (change := self._merged(each))]
        except OSError as error:
            raise self._stage.failure("read", error) from None

    def _says_nothing(self, change: Change) -> bool:
        is_in_git = old_git.repository_of(change.path) is not None
        return is_in_git and old_git.says_nothing(change.path, change.action)

    def _merged(self, change: Change) -> Change | None:
        """None if the host has the staged edit already."""
        path = change.path
        if change.conflict and path.endswith(".git/index") and self._is_only_refreshed(path):
            return dataclasses.replace(change, conflict=False)
        is_edit = (change.action, change.kind) == ("changed", "file") and change.old_mode
        if not (change.conflict and is_edit) or not self.baseline.is_same_place(path):
            return change
        base, base_mode = self.bases.of(path) or (self._committed(path), None)
        host, staged = (tree.read(path, bases.MOST_BYTES) for tree in (self.host, self.staged))
        modes = {change.mode, change.old_mode} - {base_mode}
        if base is None or host is None or staged is None or len(modes) > 1:
            return change
        merged = three_way.merged(self.hosts_setup, base, host, staged)
        if merged is None:
            return change
        self.merges[path], mode = merged, modes.pop() if modes else change.mode
        if (merged, mode) == (host, change.old_mode):
            return None
        return dataclasses.replace(change, conflict=False, merged=True, mode=mode or 0)

    def _is_only_refreshed(self, index: str) -> bool:
        """In a stage of format 1 or 2. The host's `git status` rewrites its index."""
        git_dir = os.path.dirname(index)
        git = hosts_own.git_in(self.hosts_setup, os.path.dirname(f"{self.host.top}/{git_dir}"))
        has_moved = any(self.baseline.has_changed(f"{git_dir}/{n}") for n in ("HEAD", "logs/HEAD"))
        return bool(git and not has_moved and git.attempt("diff-index", "--cached", "HEAD") == "")

    def _committed(self, path: str) -> bytes | None:
        """For a file that both sides changed at once. Git would take this base too."""
        return self.review.first_version(path) if self.review else None

    def _open_up(self, path: str, found: os.stat_result) -> int:
        """Returns the mode that the command gave it, less any set-id bit."""
        modes = self._stage.facts.setdefault("modes", {})
        if self.is_locked and _lacking(found):
            self._open_all(modes)
        return int(modes.get(path, found.st_mode)) & 0o1777

    def _open_all(self, modes: dict[str, int]) -> None:
        """A level at a time, since the true modes are saved first and there may be very many."""
        level = {"": os.lstat(self._stage.upper)}
        for _ in range(MAX_DEPTH + 2):
            if shut := {path: found for path, found in level.items() if _lacking(found)}:
                modes.update((path, found.st_mode) for path, found in shut.items())
                self._stage.save()
            for path, found in shut.items():
                self.staged.chmod(path, stat.S_IMODE(found.st_mode) | _lacking(found))
            directories = [path for path, found in level.items() if kind_of(found) == "directory"]
            below = (os.path.join(d, name) for d in directories for name in self.staged.names(d))
            level = {path: entry for path in below if (entry := self.staged.stat(path))}

    @functools.cached_property
    def executed_trees(self) -> list[str]:
        """What git's settings lead to, and what the host's own links such as `.envrc` do."""
        top = self._stage.facts["workspace"]
        names = (*executed.LIVE, *executed.HELD)
        real = {os.path.relpath(os.path.realpath(f"{top}/{name}"), top) for name in names}
        return [*self._stage.facts["executed"], *real.difference(names)]

    def _is_executed(self, path: str, action: str, kind: Kind) -> bool:
        if kind == "link" and action != "deleted" and ".git" in self.staged.link(path).split("/"):
            return True  # It would lead people to files that are not flagged there.
        if kind == "directory":  # With another mode, the hooks in it could be turned off.
            return action == "changed" and executed.matches(path, self.executed_trees)
        if old_git.repository_of(path):
            return not (self._stage.facts.get("has_git_files") and old_git.is_gits_own(path))
        is_pointer_removed = action == "deleted" and os.path.basename(path) == ".git"
        return not is_pointer_removed and executed.matches(path, self.executed_trees)

    def _directory(self, path: str, *, on_host: bool, opaque: bool) -> Iterator[Change]:
        if path.count("/") >= MAX_DEPTH:
            raise StageError(
                f"stage {self._stage.id} is over {MAX_DEPTH} directories deep; discard it"
            )
        opaque = opaque or (bool(path) and self.staged.is_opaque(path))
        names, prefix = self.staged.names(path), f"{path}/" if path else ""
        if on_host and opaque:
            for name in sorted(self._host_names(path).difference(names)):
                yield from self._deletion(prefix + name)
        for name in names:
            yield from self._entry(prefix + name, on_host, opaque)

    def _host_names(self, path: str) -> set[str]:
        ours = temporary_prefix(self._stage)
        return {name for name in self.host.names(path) if not name.startswith(ours)}

    def _entry(self, path: str, on_host: bool, opaque: bool) -> Iterator[Change]:
        new, old = self.staged.stat(path), self.baseline.look_at(path) if on_host else None
        if new is None:
            return
        is_new_git = os.path.basename(path) == ".git" and (not old or self._is_reused(path, old))
        if is_new_git and self._is_for_git(path, new):
            yield from self._deletion(path) if old else ()
            self.new_repositories.append(path)
            return
        same_kind = old is not None and stat.S_IFMT(old.st_mode) == stat.S_IFMT(new.st_mode)
        if old and (is_whiteout(new) or not same_kind):
            yield from self._deletion(path)
        if is_whiteout(new):
            return
        mode = self._open_up(path, new)
        if not (old and same_kind):
            yield self._change(path, "added", new, mode, old)
        elif mode != old.st_mode & 0o1777 or not self._same_content(path, new, old):
            yield self._change(path, "changed", new, mode, old)
        if kind_of(new) == "directory":
            yield from self._directory(path, on_host=same_kind, opaque=opaque)

    def _is_reused(self, path: str, old: os.stat_result) -> bool:
        """Whether the stage has added a worktree where the host has another."""
        named = layout.pointer(path, b"gitdir: ", self.staged)
        if not (self._private and named and kind_of(old) == "file"):
            return False
        git_dir = self._private.on_host(named, os.path.dirname(f"{self.host.top}/{path}"))
        common = layout.common_dir_of(git_dir)
        made = layout.Place(self._private, common, git_dir).private
        return common != git_dir and not os.path.lexists(git_dir) and made.kind("HEAD") == "file"

    def _is_for_git(self, path: str, new: os.stat_result) -> bool:
        """Whether it can be made afresh. Anything else of that name counts as executed."""
        if self._private is None or self._private.git is None:
            return False
        if kind_of(new) == "directory":
            return vetting.is_repository(self.staged.below(path))
        return layout.pointer(path, b"gitdir: ", self.staged) is not None

    def _deletion(self, path: str) -> Iterator[Change]:
        if (old := self.baseline.look_at(path)) and path.count("/") < MAX_DEPTH:
            for name in sorted(self._host_names(path)) if kind_of(old) == "directory" else ():
                yield from self._deletion(f"{path}/{name}")
            yield self._change(path, "deleted", old, old.st_mode & 0o1777, old)

    def same_content(self, path: str) -> bool:
        new, old = self.staged.stat(path), self.host.stat(path)
        if new is None or old is None or kind_of(new) != kind_of(old):
            return False
        return self._same_content(path, new, old)

    def _same_content(self, path: str, new: os.stat_result, old: os.stat_result) -> bool:
        if kind_of(new) != "file":
            return kind_of(new) != "link" or self.staged.link(path) == self.host.link(path)
        if new.st_size != old.st_size:
            return False
        with (
            contextlib.suppress(PermissionError),
            self.staged.open(path) as a,
            self.host.open(path) as b,
        ):
            return self.digests.same(a.fileno(), b.fileno())
        return False

    def _change(
        self,
        path: str,
        action: Literal["added", "changed", "deleted"],
        subject: os.stat_result,
        mode: int,
        old: os.stat_result | None,
    ) -> Change:
        kind = kind_of(subject)
        return Change(
            path=path,
            action=action,
            kind=kind,
            mode=mode,
            old_mode=old.st_mode & 0o1777 if old and action == "changed" else None,
            executed=self._is_executed(path, action, kind),
            conflict=self.baseline.conflicts(path, subject, old),
        )
