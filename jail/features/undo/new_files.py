"""Which files `undo` deletes. One that a checkpoint lacks is not always new."""

import contextlib
import functools
import os
import stat

from jail.features.checkpoints.storage import listing, taking
from jail.features.checkpoints.storage.store import Birth, Files, Store
from jail.features.git.storage import hiding, vetted
from jail.features.git.storage.setup import Setup
from jail.features.stage.api.choice import is_in
from jail.features.undo.past import Past
from jail.linux import inodes
from jail.linux.opened_directories import OpenedDirectories
from jail.linux.tree import Tree
from jail.plan.rules import ancestors
from jail.plan.walk import Walk
from jail.policy import patterns, secret_names
from jail.policy.set_aside import SUFFIX, UnderAnyName

IS_NEW_REPOSITORY = "it is a repository that has come since"
_WAS_NOT_SAVED = "it was moved here from a place that was not saved"


class NewFiles:
    def __init__(self, given: Setup, store: Store, past: Past) -> None:
        assert past.whole
        checkpoint, then = past.whole, past.whole_files
        self._setup, self._past, self._checkpoint, self._then = given, past, checkpoint, then
        self._host, self._walk = Tree(store.workspace), Walk([store.workspace])
        self._left_out: list[str] = store.get_json(checkpoint.left_out)
        self._staying = set(self._left_out)  # See `_stays`.
        self._saved_repositories = checkpoint.repositories.keys() & then.keys()
        self._saved_inodes = store.inodes(checkpoint)
        self._taken_ns = int(checkpoint.time * 1e9) - inodes.TICK_NS
        self.notes: dict[str, str] = {}  # Why each of these stays.
        self.too_deep: list[str] = []  # New directories that cannot be removed.

    def find(self, opened: OpenedDirectories) -> list[str]:
        """Also empty directories. What git ignored then or ignores now is none of ours."""
        self._search(opened)
        self._leave_repositories()
        directories = [path[len(self._host.top) + 1 :] for path in sorted(self._walk.paths())[1:]]
        self._leave_unsaved_directories(directories)
        files: list[str] = []
        for top in dict.fromkeys([self._host.top, *self._walk.work_trees]):
            if top == self._host.top or self._name(top) in self._checkpoint.repositories:
                listed = listing.of(self._setup, top)
                files += filter(self._is_new_file, listed.files)
                self._staying.update(listed.ignored)
        births = filter(None, (taking.birth_of(self._host, path) for path in files))
        replaced = (
            birth
            for birth in self._past.births
            if birth.path in self._past.applied_later
            or os.path.lexists(f"{self._host.top}/{birth.path}")
        )
        for birth in sorted(filter(self._is_unsaved, (*births, *replaced))):
            if self._is_new(birth.path) and not self._is_still_left_out(birth):
                self._leave(birth.path, _WAS_NOT_SAVED)
        new_files = (path for path in files if not is_in(path, self.notes))
        return [*new_files, *filter(self._is_new_and_empty, directories)]

    def would_stay(self, files: Files) -> set[str]:
        """Call after `find`. Those of these files that it would leave, but for an apply."""
        ignored = self._past.ignored_later
        left = {path for path in files if path in ignored or not self._is_new(path)}
        return left | {above for path in left for above in ancestors(path) if above in files}

    def _stays(self, path: str) -> bool:
        """All below a path in `_staying` does, except in a repository that was saved."""
        for each in (path, *ancestors(path)):
            if each in self._saved_repositories:
                return False
            if each in self._staying:
                return True
        return False

    def _name(self, path: str) -> str:
        return os.path.relpath(path, self._host.top)

    def _search(self, opened: OpenedDirectories) -> None:
        def is_new(directory: str) -> bool:
            name = self._name(directory)
            return name not in self._then and not self._stays(name)

        self._walk.load(self._setup.state_dir)
        self._walk.refresh()
        self._walk.open_barred(is_new, opened)

    def _leave(self, name: str, why: str) -> None:
        if not self._stays(name):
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

    def _leave_unsaved_directories(self, directories: list[str]) -> None:
        """Those that lie too deep, and those that were there, but not among the saved ones."""
        for name in directories:
            if stat.S_ISDIR(self._then.get(name, (0,))[0]) or self._stays(name):
                continue
            if listing.is_too_deep(name):
                self._staying.add(name)
                self.too_deep.append(name)
            elif self._existed_unsaved(name):
                self._leave(name, _WAS_NOT_SAVED)

    def _existed_unsaved(self, path: str) -> bool:
        birth = taking.birth_of(self._host, path)
        return birth is not None and self._is_unsaved(birth)

    def _is_unsaved(self, birth: Birth) -> bool:
        """Whether the inode is older than the checkpoint, which has it under no name."""
        return birth.time_ns < self._taken_ns and birth.inode not in self._saved_inodes

    def _is_still_left_out(self, birth: Birth) -> bool:
        """Whether it is a hard link to a file that is still where the checkpoint left it out."""
        path = self._left_out_inodes.get(birth.inode)
        return path is not None and taking.birth_of(self._host, path) == birth._replace(path=path)

    @functools.cached_property
    def _left_out_inodes(self) -> dict[int, str]:
        walked = (each for top in self._left_out for each in self._host.walk(top))
        return {found.st_ino: path for path, found in walked}

    def _is_new(self, path: str) -> bool:
        is_known = path in self._then or self._stays(path) or self._is_gits_own(path)
        return not is_known and not self._may_be_hidden(path)

    def _is_gits_own(self, path: str) -> bool:
        """Whether it is, or is in, the `.git` of the workspace or of a saved repository."""
        top, is_in_git, _ = f"./{path}/".partition("/.git/")
        return bool(is_in_git) and (top == "." or top[2:] in self._checkpoint.repositories)

    def _is_new_and_empty(self, directory: str) -> bool:
        """Not an open jail's mount point."""
        with contextlib.suppress(OSError):
            if self._is_new(directory) and not self._host.names(directory):
                record = vetted.Record(self._setup.state_dir)
                return not record.is_made_by_jail(f"{self._host.top}/{directory}")
        return False

    def _is_new_file(self, path: str) -> bool:
        return self._is_new(path) and self._host.kind(path) in ("file", "link")

    def _may_be_hidden(self, path: str) -> bool:
        if secret_names.of_path(path) or (SUFFIX in path and path in self._left_out_trees):
            return True
        is_dir = self._host.kind(path) == "directory"
        return hiding.is_hidden(self._with_patterns, f"{self._host.top}/{path}", is_dir=is_dir)

    @functools.cached_property
    def _left_out_trees(self) -> UnderAnyName:
        return UnderAnyName(self._left_out)

    @functools.cached_property
    def _with_patterns(self) -> Setup:
        """Those that the checkpoint's jail had. An exception could lead through a planted link."""
        top, placed = self._host.top, []
        for given in (each for each in self._checkpoint.patterns if not each.startswith("!")):
            base = os.path.join(top, os.path.expanduser(patterns.parse(given).base))
            placed.append([given, os.path.realpath(base)])
        return self._setup._replace(hide_patterns=placed, hidden=[], writable={top: True})
