"""One walk of a tree, which finds its repositories, secret files and links, and is remembered.

A directory is listed again only when its ctime has moved, which no jail can prevent.
STATE/walks/ has a cache for each tree, and beside it what was found, on which plans depend.
"""

import contextlib
import marshal
import os
import stat
import threading
import time
from collections.abc import Callable, Collection, Iterator
from hashlib import sha256

from jail.linux import atomic
from jail.linux.opened_directories import OpenedDirectories
from jail.linux.tree import Tree, is_unsearchable
from jail.plan.file_marks import is_settled
from jail.plan.host import Host
from jail.plan.machine import Machine
from jail.plan.rules import within
from jail.policy import executed, secret_names

_VERSION = 6
_WORK_TREE, _BARE = ".git", "HEAD"  # What is noted for a directory of each kind.
_VENV = "pyvenv.cfg"
SERVERS_LOCK = "postmaster.pid"
_MOST_SHARED = 16
# No longer path can be opened, by jail or by a git that seeks a repository.
_PATH_MAX, _NAME_MAX = 4096, 255
LONGEST_USABLE = 3800  # In a deeper directory, the paths of jail's own files might not fit.


def record_of(state_dir: str, tree: str) -> str:
    return f"{state_dir}/walks/{sha256(os.fsencode(tree)).hexdigest()[:24]}-{_VERSION}"


def repositories_in(listed: bytes) -> tuple[list[str], list[str]]:
    """The work trees and the bare repositories in the file `record_of(...).found`."""
    names = os.fsdecode(listed).split("\0")
    pairs = list(zip(names[::2], names[1::2], strict=False))
    return [p for kind, p in pairs if kind == _WORK_TREE], [p for kind, p in pairs if kind == _BARE]


def is_noted(directory: str, name: str) -> bool:
    is_secret = secret_names.kind(directory, name) is not None
    return is_secret or name == SERVERS_LOCK or secret_names.is_template(name)


def _is_barred(found: os.stat_result) -> bool:
    """Whether it is a directory of the user's that its mode keeps the user from searching."""
    return is_unsearchable(found.st_mode) and found.st_uid == os.geteuid() != 0


class Walk:
    def __init__(self, trees: list[str], machine: Machine | None = None) -> None:
        self._trees, self._machine = trees, machine or Machine()
        # By path: the ctime, or 0 if that could hide a change; and the subdirectories.
        self.directories: dict[str, tuple[int, tuple[str, ...]]] = {}
        self._noted: dict[str, tuple[str, ...]] = {}  # The names that matter, by directory.
        self._links: dict[str, dict[str, str]] = {}  # The text of each, by directory and name.
        self._overlong: set[str] = set()
        self._is_saved = True
        self._lock = threading.RLock()
        self._checked_at = 0.0  # When the last look at every directory began.
        self.version = 0  # It grows when a directory comes or goes.
        self.links_version = 0  # It grows when a link comes, goes or changes.
        self.unsearchable: set[str] = set()
        self.barred: set[str] = set()  # Those of them that are the user's own.

    def _having(self, name: str) -> list[str]:
        with self._lock:
            return sorted(path for path, names in self._noted.items() if name in names)

    def paths(self) -> list[str]:
        """Of all its directories."""
        with self._lock:
            return list(self.directories)

    def ctimes(self) -> dict[str, int]:
        """Of all its directories. 0 where it could hide a change."""
        with self._lock:
            return {path: ctime for path, (ctime, _) in self.directories.items()}

    def links(self) -> dict[str, str]:
        """The text of each, by its path."""
        with self._lock:
            found = self._links.items()
            return {f"{path}/{name}": each[name] for path, each in found for name in each}

    def overlong(self) -> list[str]:
        """The directories with an entry whose path is too long to search."""
        with self._lock:
            return list(self._overlong)

    @property
    def too_deep(self) -> list[str]:
        """The directories below which it may not see all, as the paths get too long."""
        return [path for path in self.paths() if len(os.fsencode(path)) >= LONGEST_USABLE]

    @property
    def work_trees(self) -> list[str]:
        """The directories that have a `.git`."""
        return self._having(_WORK_TREE)

    @property
    def bare(self) -> list[str]:
        """Those that git could take for a repository themselves."""
        return self._having(_BARE)

    @property
    def files(self) -> list[str]:
        """Those with the name of a secret, of its template, or of a server's lock."""
        with self._lock:
            pairs = [(path, name) for path, names in self._noted.items() for name in names]
        kinds = (_WORK_TREE, _BARE, _VENV)
        return sorted(f"{path}/{name}" for path, name in pairs if name not in kinds)

    @property
    def virtual_environments(self) -> list[str]:
        return self._having(_VENV)

    def load(self, state_dir: str) -> None:
        """It is only a cache, so one that cannot be read is none."""
        for tree in self._trees:
            with contextlib.suppress(OSError, ValueError, EOFError):
                record = record_of(state_dir, tree)
                stored = self._machine.read(record, self._machine.lstat(record).st_size, 0)
                directories, noted, links = marshal.loads(stored)
                self.directories |= directories
                self._noted |= noted
                self._links |= links

    def save(self, state_dir: str) -> None:
        with self._lock:
            for tree in () if self._is_saved else self._trees:
                self._save(record_of(state_dir, tree), tree)
            self._is_saved = True

    def _save(self, record: str, tree: str) -> None:
        directories = self.directories
        if len(self._trees) > 1:
            directories = {path: each for path, each in directories.items() if within(path, tree)}
        noted = {path: names for path, names in self._noted.items() if path in directories}
        links = {path: each for path, each in self._links.items() if path in directories}
        atomic.write(record, marshal.dumps((directories, noted, links)))
        pairs = sorted((name, path) for path, names in noted.items() for name in names)
        pairs += (("/", path) for path in sorted(self.unsearchable) if path in directories)
        listed = os.fsencode("".join(f"{name}\0{path}\0" for name, path in pairs) + "\n")
        if Tree("").read(f"{record}.found", 1 << 30) != listed:
            atomic.write(f"{record}.found", listed)

    def refresh(self, only: Collection[str] | None = None, *, since: float | None = None) -> None:
        """Look at `only` these directories, or at all, unless that has been done `since` then."""
        with self._lock:
            if only is None and since is not None and self._checked_at >= since:
                return
            if only is None:
                self._checked_at = time.monotonic()
            known, lstat = self.directories, self._machine.lstat
            pending = [tree for tree in self._trees if tree not in known]
            # One that could not be searched may have been so because of a directory above it.
            for path in list(known) if only is None else known.keys() & {*only, *self.unsearchable}:
                try:
                    if lstat(path).st_ctime_ns != known[path][0]:
                        pending.append(path)
                except OSError:
                    pending.append(path)
            self._list_all(pending)
            if only and self.unsearchable:
                heard = [path for path in only if os.path.dirname(path) in self.unsearchable]
                self._list_all([path for path in heard if self._add_unlisted(path)])

    def _list_all(self, pending: list[str]) -> None:
        pending.sort(reverse=True)  # Parents first, so that no link that has come is followed.
        while pending:
            path = pending.pop()
            if path in self._trees or os.path.dirname(path) in self.directories:
                pending += self._list(path)

    def _add_unlisted(self, path: str) -> bool:
        """A watcher still hears the names in a directory that is barred. True for a directory."""
        directory, name = os.path.split(path)
        try:
            is_dir = stat.S_ISDIR(self._machine.lstat(path).st_mode)
        except OSError:
            return False
        if is_dir and name != ".git":
            self.directories[directory] = (0, tuple({*self.directories[directory][1], path}))
            return True
        if not is_dir and is_noted(os.path.basename(directory), name):
            self._noted[directory] = tuple({*self._noted.get(directory, ()), name})
        return False

    def barred_among(self, is_wanted: Callable[[str], bool]) -> set[str]:
        with self._lock:
            return set(filter(is_wanted, self.barred))

    def open_barred(self, is_wanted: Callable[[str], bool], opened: OpenedDirectories) -> None:
        """Search these barred directories too, and those that come to light in them."""
        tried = set[str]()
        while new := self.barred_among(is_wanted) - tried:
            tried |= new
            for path in new:
                opened.open(path)
            self.refresh()

    def _list(self, path: str) -> list[str]:
        """Returns the new subdirectories."""
        was_unsearchable = path in self.unsearchable
        self.barred.discard(path)
        self.unsearchable.discard(path)
        self._overlong.discard(path)
        self.version += path not in self.directories
        try:
            if not stat.S_ISDIR((found := self._machine.lstat(path)).st_mode):
                raise NotADirectoryError
            if _is_barred(found):
                self.barred.add(path)
                raise PermissionError
            ctime = found.st_ctime_ns if is_settled(found.st_ctime_ns) else 0
            entries, links = self._machine.listing(path)
        except PermissionError:  # What is known to be in it may still be there.
            self._is_saved = self._is_saved and was_unsearchable
            self.unsearchable.add(path)
            self.directories[path] = (0, self.directories.get(path, (0, ()))[1])
            return []
        except OSError:
            self._forget(path)
            return []
        if (room := _PATH_MAX - len(os.fsencode(f"{path}/"))) <= _NAME_MAX:
            for name in [name for name in entries if len(os.fsencode(name)) >= room]:
                del entries[name]
                links.pop(name, None)
                self._overlong.add(path)
                ctime = 0  # The cache does not say which are overlong.
        self._set_links(path, links)
        names = (name for name, is_dir in entries.items() if is_dir and name != ".git")
        children = tuple(f"{path}/{name}" for name in names)
        for gone in set(self.directories.get(path, (0, ()))[1]).difference(children):
            self._forget(gone)
        self.directories[path], self._is_saved = (ctime, children), False
        last = os.path.basename(path)
        noted = [name for name, is_dir in entries.items() if not is_dir and is_noted(last, name)]
        if _VENV in entries:
            noted.append(_VENV)
        noted += self._kinds_of_repository(path, entries)
        self._noted.pop(path, None)
        if noted:
            self._noted[path] = tuple(noted)
        # One that was swapped for another of its name has sent no event, so each is checked.
        return [child for child in children if not self._is_as_known(child)]

    def _set_links(self, path: str, links: dict[str, str]) -> None:
        self.links_version += links != self._links.pop(path, {})
        if links:
            self._links[path] = links

    def _kinds_of_repository(self, path: str, listed: Collection[str]) -> Iterator[str]:
        """It also asks for each name as git does, since a filesystem may ignore case."""

        def has(name: str) -> bool:
            return name in listed or self._machine.lexists(f"{path}/{name}")

        if has(".git"):
            yield _WORK_TREE
        if executed.is_git_directory(has):  # Git tries it if `.git` is none.
            yield _BARE

    def _is_as_known(self, path: str) -> bool:
        with contextlib.suppress(OSError, KeyError):
            return self.directories[path][0] == self._machine.lstat(path).st_ctime_ns
        return False

    def _forget(self, path: str) -> None:
        self.version += 1
        pending = [path]
        while pending:
            self._noted.pop(path := pending.pop(), None)
            self.unsearchable.discard(path)
            self.barred.discard(path)
            self._overlong.discard(path)
            self._set_links(path, {})
            pending += self.directories.pop(path, (0, ()))[1]
        self._is_saved = False


_shared: dict[tuple[object, ...], Walk] = {}


def found_for_plan(
    host: Host, tree: str, pick: Callable[[Walk], list[str]], *, since: float
) -> list[str]:
    """What `pick` takes from a walk made `since` then. The plan goes stale once that differs."""
    walked = shared(host.resolve(host.state_dir).path, [tree], host.machine)
    walked.refresh(since=since)
    found = pick(walked)

    def is_same() -> bool:
        walked.refresh()  # The owner then need not walk again.
        return pick(walked) == found

    host.launch_checks.append(is_same)
    return found


def shared(state_dir: str, trees: list[str], machine: Machine | None = None) -> Walk:
    """The one that this process's plans and jails have for these trees. Refresh it before use."""
    key = (os.getpid(), state_dir, *trees)  # A forked worker may have been born with a lock held.
    if machine and type(machine) is not Machine:
        return Walk(trees, machine)
    if (walk := _shared.get(key)) is None:
        if len(_shared) >= _MOST_SHARED:
            _shared.clear()
        (walk := Walk(trees)).load(state_dir)
        walk = _shared.setdefault(key, walk)
    return walk
