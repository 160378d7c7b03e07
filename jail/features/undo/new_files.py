"""Which files `undo` deletes. One that a checkpoint lacks is not always new."""

import contextlib
import os
import stat
from collections.abc import Iterator

from jail.features.checkpoints.storage import listing
from jail.features.checkpoints.storage.store import Checkpoint, Files, Store, digest_of
from jail.features.git.storage.setup import Setup
from jail.features.stage.api.choice import is_in
from jail.linux import inodes
from jail.linux.opened_directories import OpenedDirectories
from jail.linux.tree import Tree
from jail.plan.rules import ancestors, within
from jail.plan.walk import Walk
from jail.policy import executed, patterns, secret_names

IS_NEW_REPOSITORY = "it is a repository that has come since"
_WAS_NOT_SAVED = "it was moved here from a place that was not saved"


class NewFiles:
    """For a checkpoint of the whole workspace, whose files are `then`."""

    def __init__(self, given: Setup, store: Store, checkpoint: Checkpoint, then: Files) -> None:
        self._setup, self._checkpoint, self._then = given, checkpoint, then
        self._host, self._walk = Tree(store.workspace), Walk([store.workspace])
        self._staying = set(store.get_json(checkpoint.left_out))  # With all that is below them.
        self._digests = {digest for _, digest in then.values()}
        self._saved_inodes = set(store.get_json(checkpoint.inodes) if checkpoint.inodes else ())
        self._taken_ns = int(checkpoint.time * 1e9) - inodes.TICK_NS
        self.notes: dict[str, str] = {}  # Why each of these stays.
        self.too_deep: list[str] = []  # New directories that cannot be removed.

    def find(self, opened: OpenedDirectories) -> Iterator[str]:
        """Also empty directories. What git ignored then or ignores now is none of ours."""
        self._search(opened)
        self._leave_repositories()
        directories = [path[len(self._host.top) + 1 :] for path in sorted(self._walk.paths())[1:]]
        self._leave_unsaved(directories)
        for top in dict.fromkeys([self._host.top, *self._walk.work_trees]):
            if top == self._host.top or self._name(top) in self._checkpoint.repositories:
                listed = listing.of(self._setup, top)
                yield from (path for path in listed.files if self._is_new_file(path))
                self._staying.update(listed.ignored)
        yield from filter(self._is_new_and_empty, directories)

    def _name(self, path: str) -> str:
        return os.path.relpath(path, self._host.top)

    def _search(self, opened: OpenedDirectories) -> None:
        def is_new(directory: str) -> bool:
            name = self._name(directory)
            return name not in self._then and not is_in(name, self._staying)

        self._walk.load(self._setup.state_dir)
        self._walk.refresh()
        self._walk.open_barred(is_new, opened)

    def _leave(self, name: str, why: str) -> None:
        if not is_in(name, self._staying):
            self._staying.add(name)
            self.notes[name] = why

    def _leave_repositories(self) -> None:
        """Of an old bare one the objects stay, as a new pack may have what was too large."""
        for name in map(self._name, self._walk.work_trees):
            if name != "." and name not in self._checkpoint.repositories:
                self._leave(name, IS_NEW_REPOSITORY)
        for path in self._walk.bare:
            if self._name(f"{path}/HEAD") in self._then:
                self._staying.add(self._name(f"{path}/objects"))
            else:
                self._leave(self._name(path), IS_NEW_REPOSITORY)

    def _leave_unsaved(self, directories: list[str]) -> None:
        """Those that lie too deep, and those that were there, but not among the saved ones."""
        for name in directories:
            if stat.S_ISDIR(self._then.get(name, (0,))[0]) or is_in(name, self._staying):
                continue
            if listing.is_too_deep(name):
                self._staying.add(name)
                self.too_deep.append(name)
            elif self._is_older(name) and self._inode(name) not in self._saved_inodes:
                self._leave(name, _WAS_NOT_SAVED)

    def _inode(self, path: str) -> int | None:
        found = self._host.stat(path)
        return found.st_ino if found else None

    def _is_new(self, path: str) -> bool:
        is_known = path in self._then or is_in(path, self._staying)
        return not is_known and not self._may_be_hidden(path)

    def _is_new_and_empty(self, directory: str) -> bool:
        """A held one may be an open jail's mount point."""
        if directory in (*executed.HELD, executed.WORK_TREES) or not self._is_new(directory):
            return False
        with contextlib.suppress(OSError):
            return not self._host.names(directory)
        return False

    def _is_new_file(self, path: str) -> bool:
        if not self._is_new(path) or self._host.kind(path) not in ("file", "link"):
            return False
        if self._is_only_copy(path):
            self._leave(path, _WAS_NOT_SAVED)
        return path not in self._staying

    def _is_older(self, path: str) -> bool:
        born = inodes.birth_time(f"{self._host.top}/{path}")
        return born is not None and born < self._taken_ns

    def _is_only_copy(self, path: str) -> bool:
        """Whether it is unchanged since before the checkpoint, which does not have its content."""
        found = self._host.stat(path)
        if not found or not stat.S_ISREG(found.st_mode) or found.st_nlink > 1:
            return False
        if found.st_mtime_ns >= self._taken_ns or not self._is_older(path):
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
