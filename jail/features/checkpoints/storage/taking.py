"""Making a checkpoint: of a whole workspace, or of the paths that an apply is about to change."""

import contextlib
import errno
import marshal
import os
import stat
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from jail.errors import JailError
from jail.features.checkpoints.storage import listing
from jail.features.checkpoints.storage.store import CACHE, Birth, Checkpoint, Files, Occasion, Store
from jail.features.git.storage import hosts_own, layout, planted, state, vetted
from jail.features.git.storage.merging import mark
from jail.features.git.storage.setup import Setup
from jail.linux import atomic, inodes
from jail.linux.mounts import NOTHING_THERE
from jail.linux.tree import Tree
from jail.plan.file_marks import is_settled
from jail.plan.rules import ancestors
from jail.plan.walk import Walk
from jail.policy.executed import WORK_TREES

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
LARGEST_FILE, MOST_NEW_BYTES = 32 << 20, 2 << 30


class Marks(NamedTuple):
    """For one work tree. While one stays the same, what it stands for is not read again."""

    names: object  # Of its directories.
    git: object  # Of its refs, index and settings. None if that is not known.


def _git_state(store: Store, given: Setup, top: str) -> str | None:
    git = hosts_own.git_in(given, top)
    return store.put_json(state.read(git)) if git else None


def _entry(store: Store, tree: Tree, path: str, found: os.stat_result) -> tuple[int, str]:
    if stat.S_ISLNK(found.st_mode):
        return found.st_mode, store.put(os.fsencode(tree.link(path)))
    if not stat.S_ISREG(found.st_mode):
        return found.st_mode, ""
    with tree.open(path) as file:
        return found.st_mode, store.put_file(file.fileno())


def cannot_keep(workspace: str, path: str) -> bool:
    """Whether a file is there that this user may delete, perhaps, but not read."""
    tree = Tree(workspace)
    try:
        if tree.kind(path) == "file":
            with tree.open(path):
                pass
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def of_paths(
    workspace: str,
    paths: Iterable[str],
    work_trees: Iterable[str],
    occasion: Occasion,
    about: str,
    modes: Mapping[str, int] | None = None,
) -> Checkpoint:
    """Whatever their size, and whether or not git ignores them. Raises OSError.

    It passes over those that `cannot_keep` names, so the caller must leave these in place.
    `modes` has further directories, each with the mode to save. "" is the workspace itself.
    """
    given, tree = hosts_own.setup_for(workspace), Tree(workspace)
    store, files = Store(given.state_dir, workspace), Files()
    with store.shared():
        for path in paths:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                found = tree.stat(path)
                files[path] = _entry(store, tree, path, found) if found else (0, "")
        files |= {path: (mode, "") for path, mode in (modes or {}).items()}
        top_mode, _ = files.pop("", (None, ""))
        ignored, births = _for_earlier_ones(store, [path for path in files if files[path][0]])
        states = {top: _git_state(store, given, top) or "" for top in work_trees}
        store.save(
            new := Checkpoint(
                id=store.new_id(),
                occasion=occasion,
                about=about,
                workspace=workspace,
                is_whole=False,
                parts=store.put_files(files),
                file_count=len(files),
                left_out=store.put_json(ignored),
                too_large=[],
                repositories={
                    os.path.relpath(top, workspace): states[top] for top in states if states[top]
                },
                patterns=[],
                account=None,
                mode=top_mode and stat.S_IMODE(top_mode),
                births=store.put_json(births),
            )
        )
    return new


def note_outcome(kept: Checkpoint) -> None:
    """After an apply or an undo, so that undoing it leaves the user's other work in git alone."""
    if not kept.repositories:
        return
    given = hosts_own.setup_for(kept.workspace)
    store = Store(given.state_dir, kept.workspace)
    with contextlib.suppress(JailError, OSError), store.shared():
        tops = {name: os.path.normpath(f"{kept.workspace}/{name}") for name in kept.repositories}
        after = {name: found for name in tops if (found := _git_state(store, given, tops[name]))}
        store.amend(kept._replace(repositories_after=after))


def _for_earlier_ones(store: Store, paths: list[str]) -> tuple[list[str], list[Birth]]:
    """Which of these files git ignores, and when each was made.

    An undo to an earlier whole checkpoint needs both, and cannot ask once the files are replaced.
    """
    whole = next((each for each in store.checkpoints() if each.is_whole), None)
    if whole is None:
        return [], []
    given, tree = hosts_own.setup_for(store.workspace, whole.account), Tree(store.workspace)
    births = (birth_of(tree, path) for path in paths)
    return sorted(listing.ignored_among(given, paths)), list(filter(None, births))


def birth_of(tree: Tree, path: str) -> Birth | None:
    """None if it is gone, or the filesystem does not keep the time."""
    born, found = inodes.birth_time(f"{tree.top}/{path}", follow_symlinks=False), tree.stat(path)
    return Birth(path, found.st_ino, born) if born and found else None


class WholeWorkspace:
    """It reads only the files that have changed since any jail last did."""

    def __init__(self, given: Setup, patterns: list[str], walk: Walk) -> None:
        self._setup, self._patterns, self._walk = given, patterns, walk
        self._tree, self.store = Tree(given.workspace), Store(given.state_dir, given.workspace)
        self._cache: dict[str, Any] = {}
        self._has_changed = False

    @property
    def unreadable(self) -> list[str]:
        """After `take`, the files that it had no permission to read."""
        return list(self._cache.get("unreadable", ()))

    def take(
        self, marks: Mapping[str, Marks], hidden: Collection[str], occasion: Occasion
    ) -> Checkpoint | None:
        """`marks` has each work tree. None if work has changed nothing since the last one."""
        with self.store.shared():
            self._load_cache()
            new = self._read(marks, hidden)._replace(occasion=occasion)
            if self._has_changed:
                atomic.write(f"{self.store.directory}/{CACHE}", marshal.dumps(self._cache))
            last = next(self.store.checkpoints(), None)
            if last and last[3:] == new[3:]:  # All but the id, the occasion and what it is about.
                if occasion == "work":
                    return None
                os.unlink(f"{self.store.directory}/{last.id}.json")
            self.store.save(new := new._replace(id=self.store.new_id()))
            return new

    def _load_cache(self) -> None:
        """It is only a cache, so one that cannot be read is none."""
        self._cache, self._has_changed = {"tops": {}, "files": marshal.dumps({})}, False
        with contextlib.suppress(ValueError, EOFError):
            self._cache = marshal.loads(Tree(self.store.directory).read(CACHE, 1 << 32) or b"")

    def _read(self, marks: Mapping[str, Marks], hidden: Collection[str]) -> Checkpoint:
        tops = {top: self._work_tree(top, marks[top]) for top in marks}
        self._cache["tops"] = tops
        ignored = [path for each in tops.values() for path in each["ignored"]]
        ignored += (git_dirs := {each["git_dir"] for each in tops.values() if each.get("git_dir")})
        if self._has_changed or self._cache.get("hidden") != sorted(hidden) or self._is_stale():
            listed = (path for each in tops.values() for path in each["files"].split("\0") if path)
            in_git_dirs = tuple(f"{path}/" for path in git_dirs)
            self._read_files(
                [path for path in listed if not path.startswith(in_git_dirs)],
                self._directories(tops, set(ignored), hidden),
                set(hidden),
            )
        left_out = {*ignored, *hidden, *self._cache["unread"], *self._cache["too_large"]}
        return Checkpoint(
            id="",
            occasion="jail",
            about="",
            workspace=self._setup.workspace,
            is_whole=True,
            parts=self._cache["parts"],
            file_count=len(self._cache["ctimes"]),
            left_out=self.store.put_json(sorted(left_out)),
            too_large=self._cache["too_large"],
            repositories={
                os.path.relpath(top, self._tree.top): each["git"]
                for top, each in tops.items()
                if each["git"]
            },
            patterns=self._patterns,
            account=self._setup.account,
            mode=stat.S_IMODE(os.stat(self._tree.top).st_mode),
            inodes=self._cache.get("inodes"),
        )

    def _work_tree(self, top: str, marks: Marks) -> dict[str, Any]:
        known: dict[str, Any] = self._cache["tops"].get(top, {"rules": []})
        if marks.git is None or known.get("git_mark") != marks.git:
            known |= {"git": _git_state(self.store, self._setup, top), "git_mark": marks.git}
            known["git_dir"] = known["git"] and self._git_dir_among_files(top)
            self._has_changed = True
        if known.get("mark") != mark(known["rules"], marks.names, known["git"]):
            files, ignored = listing.of(self._setup, top)
            rules = [f"{self._tree.top}/{path}" for path in files if path.endswith(".gitignore")]
            rules.append(f"{top}/.git/info/exclude")
            known |= {"files": "\0".join(files), "ignored": ignored, "rules": rules}
            known["mark"], self._has_changed = mark(rules, marks.names, known["git"]), True
        return known

    def _git_dir_among_files(self, top: str) -> str | None:
        """Such as `.bare`. Its state is saved through git, as that of a `.git` is."""
        common, prefix = layout.common_dir_of(layout.git_dir_of(top) or ""), f"{self._tree.top}/"
        is_listed = common.startswith(prefix) and planted.is_exposed(common)
        return common.removeprefix(prefix) if is_listed else None

    def _is_stale(self) -> bool:
        """Whether a file has changed. Most launches read no more of the cache than this does."""
        paths, lstat = self._cache["paths"].split(b"\0")[:-1], os.lstat
        with contextlib.suppress(OSError), self._tree.directory("") as top:
            ctimes = [lstat(path, dir_fd=top).st_ctime_ns for path in paths]
            return bool(
                ctimes != self._cache["ctimes"] or self._cache["too_large"] or self.unreadable
            )
        return True

    def _directories(
        self, work_trees: Collection[str], ignored: set[str], hidden: Collection[str]
    ) -> list[str]:
        """Git lists no empty one, but a bare repository is broken without its empty `refs`.

        A repository is saved even if it lies where the one around it ignores files.
        """
        prefix, left_out = f"{self._tree.top}/", {*ignored, *hidden}
        hidden_ones = tuple(f"{prefix}{path}/" for path in hidden)
        pending = [top for top in work_trees if not f"{top}/".startswith(hidden_ones)]
        found = [top.removeprefix(prefix) for top in pending if top.startswith(prefix)]
        for directory in pending:
            for child in self._walk.directories.get(directory, (0, ()))[1]:
                if child not in work_trees and (path := child.removeprefix(prefix)) not in left_out:
                    found.append(path)
                    pending += [] if listing.is_too_deep(path) else [child]
        return found

    def _read_files(self, paths: list[str], directories: list[str], hidden: set[str]) -> None:
        """Bring the cache up to date. For each file it has the ctime, inode, mode and digest."""
        known, files = marshal.loads(self._cache["files"]), {}
        unread, unreadable, room = [], [], MOST_NEW_BYTES
        too_large = list(filter(listing.is_too_deep, directories))
        too_deep = tuple(f"{path}/" for path in too_large)
        secrets = {found.st_ino for path in hidden if (found := self._tree.stat(path))}
        in_hidden = tuple(f"{path}/" for path in hidden)
        with self._tree.directory("") as top:
            for path in (path for path in paths if not path.startswith(too_deep)):
                try:
                    found, old = os.lstat(path, dir_fd=top), known.get(path)
                    if found.st_ino in secrets or path in hidden or path.startswith(in_hidden):
                        unread.append(path)
                    elif old and old[0] == found.st_ctime_ns and old[1] == found.st_ino:
                        files[path] = old
                    elif found.st_size > min(room, LARGEST_FILE):
                        too_large.append(path)
                    elif stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode):
                        ctime = found.st_ctime_ns if is_settled(found.st_ctime_ns) else 0
                        entry = _entry(self.store, self._tree, path, found)
                        files[path], room = (ctime, found.st_ino, *entry), room - found.st_size
                except OSError as error:
                    if error.errno in _DISK_FULL:
                        raise
                    if error.errno not in NOTHING_THERE:
                        unread.append(path)
                        unreadable.append(path)
        saved = self._with_parents(files, set(directories).difference(too_large))
        numbers = [*(each.st_ino for each in saved.values()), *(each[1] for each in files.values())]
        self._cache["inodes"] = self.store.put_inodes(numbers)
        modes = {path: (saved[path].st_mode, "") for path in saved.keys() - self._mount_points()}
        if files != known or modes != self._cache.get("modes"):
            entries = modes | {path: each[2:] for path, each in files.items()}
            self._cache |= {
                "files": marshal.dumps(files),
                "modes": modes,
                "parts": self.store.put_files(entries),
                "paths": os.fsencode("".join(f"{path}\0" for path in files)),
                "ctimes": [each[0] for each in files.values()],
            }
        self._cache |= {"hidden": sorted(hidden), "unread": unread, "too_large": too_large}
        self._cache["unreadable"] = unreadable
        self._has_changed = True

    def _with_parents(
        self, files: Iterable[str], directories: set[str]
    ) -> dict[str, os.stat_result]:
        """These directories, and all that are above them or above the files."""
        nearest, saved = {path.rpartition("/")[0] for path in files} | directories, {}
        with self._tree.directory("") as top:
            for path in {above for each in nearest for above in ancestors(f"{each}/")}:
                with contextlib.suppress(OSError):
                    if stat.S_ISDIR((found := os.lstat(path, dir_fd=top)).st_mode):
                        saved[path] = found
        return saved

    def _mount_points(self) -> set[str]:
        """The held directories that jail made for an open jail, and that are still empty."""
        record, top = vetted.Record(self._setup.state_dir), self._tree.top
        made = filter(record.is_made_by_jail, (*self._setup.held, f"{top}/{WORK_TREES}"))
        return set(filter(self._holds_only_mount_points, (os.path.relpath(p, top) for p in made)))

    def _holds_only_mount_points(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            return all(f"{path}/{name}" == WORK_TREES for name in self._tree.names(path))
        return False
