"""Which files `undo` deletes. One that a checkpoint lacks is not always new."""

import contextlib
import os
import stat
from collections.abc import Collection, Iterator

from jail.features.checkpoints.storage import listing
from jail.features.checkpoints.storage.store import Checkpoint, Files, Store, digest_of
from jail.features.git.storage.setup import Setup
from jail.linux import inodes
from jail.linux.opened_directories import OpenedDirectories
from jail.linux.tree import Tree
from jail.plan.rules import ancestors, within
from jail.plan.walk import Walk
from jail.policy import patterns, secret_names


def is_in(path: str, paths: Collection[str]) -> bool:
    return any(each in paths for each in (path, *ancestors(path)))


class NewFiles:
    """For a checkpoint of the whole workspace, whose files are `then`."""

    def __init__(self, given: Setup, store: Store, checkpoint: Checkpoint, then: Files) -> None:
        self._setup, self._checkpoint, self._then = given, checkpoint, then
        self._host, self._walk = Tree(store.workspace), Walk([store.workspace])
        self._staying = set(store.get_json(checkpoint.left_out))  # With all that is below them.
        self._digests = {digest for _, digest in then.values()}
        self.notes: list[str] = []  # What stays, and why.
        self.too_deep: list[str] = []  # New directories that cannot be removed.

    def find(self, opened: OpenedDirectories) -> Iterator[str]:
        """What git ignored then or ignores now, and what a jail would hide, is none of ours."""
        self._search(opened)
        self._leave_bare_repositories()
        self._leave_deep_directories()
        for top in dict.fromkeys([self._host.top, *self._walk.work_trees]):
            if top != self._host.top and self._name(top) not in self._checkpoint.repositories:
                self.notes.append(f"{top} is a repository that has come since, and stays")
                continue
            for path in listing.of(self._setup, top).files:
                is_new = path not in self._then and not is_in(path, self._staying)
                if is_new and self._may_go(path):
                    yield path

    def _name(self, path: str) -> str:
        return os.path.relpath(path, self._host.top)

    def _search(self, opened: OpenedDirectories) -> None:
        def is_new(directory: str) -> bool:
            name = self._name(directory)
            return name not in self._then and not is_in(name, self._staying)

        self._walk.load(self._setup.state_dir)
        self._walk.refresh()
        self._walk.open_barred(is_new, opened)

    def _leave_bare_repositories(self) -> None:
        """The objects of an old one stay too. A new pack may have what the checkpoint lacks."""
        for path in self._walk.bare:
            if self._name(f"{path}/HEAD") in self._then:
                self._staying.add(self._name(f"{path}/objects"))
            elif not is_in(name := self._name(path), self._staying):
                self._staying.add(name)
                self.notes.append(f"{path} is a repository that has come since, and stays")

    def _leave_deep_directories(self) -> None:
        for name in (path[len(self._host.top) + 1 :] for path in sorted(self._walk.paths())):
            if listing.is_too_deep(name) and not is_in(name, self._staying):
                self._staying.add(name)
                self.too_deep.append(name)

    def _may_go(self, path: str) -> bool:
        if self._host.kind(path) not in ("file", "link") or self._may_be_hidden(path):
            return False
        if is_only_copy := self._is_only_copy(path):
            self.notes.append(f"{path} stays: it was moved here from a place that was not saved")
        return not is_only_copy

    def _is_only_copy(self, path: str) -> bool:
        """Whether it is older than the checkpoint, which does not have its content."""
        taken_ns = int(self._checkpoint.time * 1e9) - inodes.TICK_NS
        found = self._host.stat(path)
        if not found or not stat.S_ISREG(found.st_mode) or found.st_nlink > 1:
            return False
        born = inodes.birth_time(f"{self._host.top}/{path}")
        if born is None or max(born, found.st_mtime_ns) >= taken_ns:
            return False
        with contextlib.suppress(OSError), self._host.open(path) as file:
            return digest_of(file.fileno()) not in self._digests
        return True

    def _may_be_hidden(self, path: str) -> bool:
        if secret_names.of_path(path):
            return True
        for pattern in map(patterns.parse, self._checkpoint.patterns):
            base = os.path.normpath(os.path.join(self._host.top, os.path.expanduser(pattern.base)))
            for each in (f"{self._host.top}/{name}" for name in (path, *ancestors(path))):
                names = each.removeprefix(f"{base}/").split("/")
                if not pattern.negated and within(each, base) and pattern.matches(names):
                    return True
        return False
