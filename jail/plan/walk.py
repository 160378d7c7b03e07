"""One walk of a tree, which finds its repositories and its `.env` files, and is remembered.

A directory is listed again only when its ctime has moved, which no jail can prevent.
STATE/walks/ has a cache for each tree, and beside it the repositories, on which plans depend.
"""

import contextlib
import marshal
import os
import stat
from collections.abc import Collection, Iterator
from hashlib import sha256

from jail.linux import atomic
from jail.linux.tree import Tree
from jail.plan.file_marks import is_settled
from jail.plan.machine import Machine
from jail.plan.rules import within

_VERSION = 1
_WORK_TREE, _BARE = ".git", "HEAD"  # What is noted for a directory of each kind.
_LONGEST_PATH = 3800  # Git could not open its own files in a deeper one.


def record_of(state_dir: str, tree: str) -> str:
    return f"{state_dir}/walks/{sha256(os.fsencode(tree)).hexdigest()[:24]}-{_VERSION}"


def repositories_in(listed: bytes) -> tuple[list[str], list[str]]:
    """The work trees and the bare repositories in the file `record_of(...).repositories`."""
    names = os.fsdecode(listed).split("\0")
    pairs = list(zip(names[::2], names[1::2], strict=False))
    return [p for kind, p in pairs if kind == _WORK_TREE], [p for kind, p in pairs if kind == _BARE]


class Walk:
    def __init__(self, trees: list[str], machine: Machine | None = None) -> None:
        self._trees, self._machine = trees, machine or Machine()
        # By path: the ctime, or 0 if that could hide a change; and the subdirectories.
        self.directories: dict[str, tuple[int, tuple[str, ...]]] = {}
        self._noted: dict[str, tuple[str, ...]] = {}  # The names that matter, by directory.
        self._is_saved = True
        self.unsearchable: set[str] = set()
        self.barred: set[str] = set()  # Those of them that are the user's own.

    def _having(self, name: str) -> list[str]:
        return sorted(path for path, names in self._noted.items() if name in names)

    @property
    def work_trees(self) -> list[str]:
        """The directories that have a `.git`."""
        return self._having(_WORK_TREE)

    @property
    def bare(self) -> list[str]:
        """Those that git could take for a repository themselves."""
        return self._having(_BARE)

    @property
    def dotenv_files(self) -> list[str]:
        paths = ((path, name) for path, names in self._noted.items() for name in names)
        return sorted(f"{path}/{name}" for path, name in paths if name.startswith(".env"))

    @property
    def virtual_environments(self) -> list[str]:
        return self._having("pyvenv.cfg")

    def load(self, state_dir: str) -> None:
        """It is only a cache, so one that cannot be read is none."""
        for tree in self._trees:
            with contextlib.suppress(OSError, ValueError, EOFError):
                record = record_of(state_dir, tree)
                stored = self._machine.read(record, self._machine.lstat(record).st_size, 0)
                directories, noted = marshal.loads(stored)
                self.directories |= directories
                self._noted |= noted

    def save(self, state_dir: str) -> None:
        for tree in () if self._is_saved else self._trees:
            directories = {p: each for p, each in self.directories.items() if within(p, tree)}
            noted = {path: names for path, names in self._noted.items() if path in directories}
            atomic.write(record := record_of(state_dir, tree), marshal.dumps((directories, noted)))
            found = (
                (kind, p) for kind in (_WORK_TREE, _BARE) for p in self._having(kind) if p in noted
            )
            listed = os.fsencode("".join(f"{kind}\0{path}\0" for kind, path in found) + "\n")
            if Tree("").read(f"{record}.repositories", 1 << 30) != listed:
                atomic.write(f"{record}.repositories", listed)
        self._is_saved = True

    def refresh(self, only: Collection[str] | None = None) -> list[str]:
        """Look at `only` these directories, or at all. Returns those that were listed."""
        known, lstat = self.directories, self._machine.lstat
        pending = [tree for tree in self._trees if tree not in known]
        for path in list(known) if only is None else [path for path in only if path in known]:
            try:
                if lstat(path).st_ctime_ns != known[path][0]:
                    pending.append(path)
            except OSError:
                pending.append(path)
        pending.sort(reverse=True)  # Parents first, so that no link that has come is followed.
        listed = []
        while pending:
            path = pending.pop()
            if path in self._trees or os.path.dirname(path) in known:
                pending += self._list(path)
                listed.append(path)
        return listed

    @contextlib.contextmanager
    def opened_up(self) -> Iterator[bool]:
        """Search the barred directories too, since git can enter one that cannot be listed.

        Call while no command runs. Yields whether there were any, and restores their modes.
        """
        host, modes = Tree(""), dict[str, int]()
        try:
            while new := self.barred - modes.keys():
                for path in new:
                    modes[path] = 0
                    with contextlib.suppress(OSError):
                        modes[path] = os.lstat(path).st_mode
                        host.chmod(path, stat.S_IMODE(modes[path]) | 0o700)
                self.refresh()
            yield bool(modes)
        finally:
            for path in sorted(modes, reverse=True):
                with contextlib.suppress(OSError):
                    if stat.S_ISDIR(modes[path]):
                        host.chmod(path, stat.S_IMODE(modes[path]))

    def _list(self, path: str) -> list[str]:
        """Returns the new subdirectories."""
        self.barred.discard(path)
        self.unsearchable.discard(path)
        try:
            if not stat.S_ISDIR((found := self._machine.lstat(path)).st_mode):
                raise NotADirectoryError
            if found.st_mode & 0o500 != 0o500 and found.st_uid == os.geteuid() != 0:
                self.barred.add(path)
                raise PermissionError
            ctime = found.st_ctime_ns if is_settled(found.st_ctime_ns) else 0
            entries = dict(self._machine.entries(path))
        except PermissionError:  # What is known to be in it may still be there.
            self.unsearchable.add(path)
            self.directories[path] = (0, self.directories.get(path, (0, ()))[1])
            return []
        except OSError:
            self._forget(path)
            return []
        names = (name for name, is_dir in entries.items() if is_dir and name != ".git")
        below = (f"{path}/{name}" for name in names if len(path) < _LONGEST_PATH)
        children = tuple(below)
        for gone in set(self.directories.get(path, (0, ()))[1]).difference(children):
            self._forget(gone)
        self.directories[path], self._is_saved = (ctime, children), False
        noted = [name for name in entries if name == ".env" or name.startswith(".env.")]
        noted += entries.keys() & {"pyvenv.cfg"}
        if ".git" in entries:
            noted.append(_WORK_TREE)
        elif "HEAD" in entries and ("objects" in entries or "commondir" in entries):
            noted.append(_BARE)
        self._noted.pop(path, None)
        if noted:
            self._noted[path] = tuple(noted)
        # One that was swapped for another of its name has sent no event, so each is checked.
        return [child for child in children if not self._is_as_known(child)]

    def _is_as_known(self, path: str) -> bool:
        with contextlib.suppress(OSError, KeyError):
            return self.directories[path][0] == self._machine.lstat(path).st_ctime_ns
        return False

    def _forget(self, path: str) -> None:
        pending = [path]
        while pending:
            self._noted.pop(path := pending.pop(), None)
            self.unsearchable.discard(path)
            self.barred.discard(path)
            pending += self.directories.pop(path, (0, ()))[1]
        self._is_saved = False
