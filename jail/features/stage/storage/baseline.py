"""What the host had at each staged path, and whether it has changed that since."""

import dataclasses
import enum
import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

from jail.features.stage.storage import census, store
from jail.features.stage.storage.bases import Bases
from jail.features.stage.storage.change import Change
from jail.features.stage.storage.store import Stored
from jail.linux.tree import Tree, version_of
from jail.plan.rules import ancestors

# In place of a ctime, for what the host did while the jail was open.
_MOVED = -1  # At or below a directory that it may have moved there.
_REPLACED = -2  # At or below a directory that is known not to be the one that the jail began with.
_CHMOD = -3  # A directory whose mode it may have changed.


class Carried(enum.StrEnum):
    """What was known about a staged path when the stage was resumed, or got it back."""

    CONFLICT = "conflict"
    CLASH = "clash"  # Both sides made it, so it conflicts while the host has it.
    PRESENT = "present"  # No conflict, and the host had the file.


class _Mark(NamedTuple):
    """Stored as an array, in this order. A directory has no links, size or mtime here."""

    mode: int
    ctime: int = 0
    links: int = 0
    inode: int = 0  # Format 1 has none for a directory.
    size: int = 0
    mtime: int = 0

    @classmethod
    def of(cls, found: os.stat_result) -> "_Mark":
        if stat.S_ISDIR(found.st_mode):
            return cls(found.st_mode, inode=found.st_ino)
        return cls(
            found.st_mode,
            found.st_ctime_ns,
            found.st_nlink,
            found.st_ino,
            found.st_size,
            found.st_mtime_ns,
        )

    @property
    def version(self) -> tuple[int, ...]:
        """Without the ctime, which moves when apply replaces another hard link to the file."""
        return self.mode, self.inode, self.size, self.mtime


class Baseline:
    """Finds the host's changes in two ways.

    A change while the jail was open left a ctime later than the stage's beginning. A later one
    differs from the marks that were stored when the jail closed. A "look" is one pass over the
    host's side of the staged paths.
    """

    def __init__(self, stage: Stored, host: Tree, bases: Bases) -> None:
        self._stage, self._host, self._bases = stage, host, bases
        self.began: int = stage.facts["began_ns"]
        self._carried: dict[str, str] = stage.facts.get("carried", {})
        self._seen: dict[str, _Mark] = {}
        self._found: dict[str, os.stat_result | None] = {}
        self._census: dict[str, list[int]] | None = stage.facts.get("directories")

    def start(self) -> None:
        """Begin a look, at the workspace itself."""
        self._seen, self._found = {}, {}
        if self._census is not None and "host" not in self._stage.facts:
            self._census = (self._stage.read(census.FILE) or {}) | self._census
        self.look_at("")

    def look_at(self, path: str) -> os.stat_result | None:
        """Note what the host has there now. Look at a directory before what it holds."""
        found = self._found[path] = self._host.stat(path)
        if found:
            mark, above = _Mark.of(found), self._seen.get(os.path.dirname(path))
            if above and above.ctime == _REPLACED:
                mark = mark._replace(ctime=_REPLACED)
            elif above and above.ctime == _MOVED:
                mark = mark._replace(ctime=_MOVED)
            elif stat.S_ISDIR(mark.mode):
                mark = mark._replace(ctime=self._directory_change(path, found))
            self._seen[path] = mark
        return found

    def _directory_change(self, path: str, found: os.stat_result) -> int:
        """_MOVED, _REPLACED or _CHMOD if the host did that since the stage began, else 0."""
        known = (self._census or {}).get(path)
        if known and known[0] != found.st_ino and not self._is_remade_by_git(path):
            return _REPLACED
        if not path or found.st_ctime_ns <= self.began:
            return 0
        if known and known[1] != found.st_mode:
            return _CHMOD
        # A move or chmod sets only the ctime. A later change to the names in it hides that.
        plainly_touched = found.st_ctime_ns != found.st_mtime_ns
        if self._census is None:  # Format 1.
            return _MOVED if plainly_touched else 0
        parent = self._found.get(os.path.dirname(path))
        could_have_moved = parent is None or parent.st_ctime_ns > self.began
        if could_have_moved and (plainly_touched or not known):
            return _MOVED
        return 0 if known else _CHMOD

    def keep(self) -> None:
        """Store the first full look after the jail closed. If the disk is full, a later one."""
        if "host" not in self._stage.facts:
            self._stage.facts["host"] = self._seen
            try:
                self._stage.save()
            except OSError as error:
                if error.errno not in store.DISK_FULL:
                    raise

    def contest(self, paths: Iterable[str]) -> None:
        """These have come back into the stage, which does not know what the host did meanwhile."""
        self._carried |= dict.fromkeys(paths, Carried.CONFLICT)
        self._stage.facts["carried"] = self._carried
        self._stage.save()

    def accept(self, paths: Iterable[str]) -> None:
        """An undo has given the host its old versions of these back, which is no edit."""
        facts = self._stage.facts
        for path in paths:
            self._carried.pop(path, None)
            if found := self._host.stat(path):
                facts["host"][path] = _Mark.of(found)._replace(ctime=0)
                facts.setdefault("restored", {})[str(found.st_ino)] = found.st_ctime_ns
            else:
                facts["host"].pop(path, None)
        self._stage.save()

    def seen(self, path: str) -> os.stat_result | None:
        """What the host had there at this look."""
        return self._found.get(path)

    def is_as_seen(self, path: str) -> bool:
        """Whether the host still has what it had at this look."""
        now, seen = self._host.stat(path), self._found.get(path)
        if now is None or seen is None:
            return now is seen
        if version_of(now) != version_of(seen):
            return False
        if stat.S_ISDIR(now.st_mode) or seen.st_nlink > 1:  # apply itself moves their ctimes.
            return True
        return now.st_ctime_ns in (seen.st_ctime_ns, self._restored(now.st_ino))

    def _restored(self, inode: int) -> int | None:
        """The ctime that a file got when an apply was taken back."""
        restored: dict[str, int] = self._stage.facts.get("restored", {})
        return restored.get(str(inode))

    def _kept(self, path: str) -> _Mark | None:
        kept = self._stage.facts.get("host", self._seen).get(path)
        return _Mark(*kept) if kept else None

    def is_in_replaced_directory(self, path: str) -> bool:
        """Whether the host has replaced `path`, or a directory above it, with another one."""
        for above in (path, *ancestors(path), ""):
            then, now = self._kept(above), self._seen.get(above)
            if then and then.ctime == _REPLACED:
                return True
            if not (then and now and stat.S_ISDIR(then.mode) and stat.S_ISDIR(now.mode)):
                continue
            if then.inode not in (0, now.inode) and not self._is_remade_by_git(above):
                return True
        return "" not in self._seen

    def is_same_place(self, path: str) -> bool:
        """Whether the host's file is in the directory in which the jail had it."""
        then = self._kept(path)
        return not self.is_in_replaced_directory(path) and not (then and then.ctime < 0)

    @staticmethod
    def _is_remade_by_git(path: str) -> bool:
        """git removes these when they are empty, and makes them again when it needs them."""
        return any(f".git/{name}/" in path for name in ("objects", "refs", "logs"))

    def has_changed(self, path: str) -> bool:
        """Whether the host has changed this file, which need not be a staged one."""
        found = self._found[path] if path in self._found else self.look_at(path)
        then = self._kept(path)
        if then is None or found is None:
            return found is not None and found.st_ctime_ns > self.began
        return self._file_differs(then, _Mark.of(found))

    def is_new_on_host(self, path: str) -> bool:
        """Whether all that the host did was to make this path."""
        if self.is_in_replaced_directory(path) or self.seen(path) is None:
            return False
        if path in self._carried:
            return self._carried[path] == Carried.CLASH
        return self._kept(path) is None

    def with_carried(self, change: Change) -> Change:
        """Corrects `conflict` by what was known when the stage was resumed."""
        path, carried = change.path, self._carried.get(change.path)
        if carried is None:
            return change
        is_there = self.seen(path) is not None
        if carried == Carried.CLASH:
            conflict = is_there or self.is_in_replaced_directory(path)
        elif carried == Carried.PRESENT:  # git itself removes a ref's file when it packs it.
            conflict = change.conflict or not (is_there or self._is_remade_by_git(path))
        else:
            conflict = True
        return dataclasses.replace(change, conflict=conflict)

    def conflicts(self, path: str, subject: os.stat_result, found: os.stat_result | None) -> bool:
        """`subject` is the staged change's file; `found` is what the host has now."""
        if self.is_in_replaced_directory(path):
            return True
        then = self._kept(path)
        if found and self._bases.is_current(path, found) and self.is_same_place(path):
            return False
        if then is None and found is None:  # The host may have deleted it while the jail was open.
            return self._bases.host_had(path) and not stat.S_ISDIR(subject.st_mode)
        if then is None:  # The host has made it since. Two new directories can merge.
            return found is not None and not stat.S_ISDIR(found.st_mode)
        if found is None:  # The host's doing, unless an apply was making way for a new kind.
            same_kind = stat.S_IFMT(then.mode) == stat.S_IFMT(subject.st_mode)
            return same_kind and not stat.S_ISDIR(then.mode)
        if not stat.S_ISDIR(found.st_mode):
            return self._file_differs(then, _Mark.of(found))
        if not stat.S_ISDIR(then.mode):
            return False
        if subject is found:  # A deletion, which the kernel refuses while anything is in it.
            return then.ctime == _MOVED or then.mode != found.st_mode
        half_applied = found.st_mode & 0o1777 == subject.st_mode & 0o1777 | 0o700
        return then.ctime < 0 or (then.mode != found.st_mode and not half_applied)

    def _file_differs(self, then: _Mark, now: _Mark) -> bool:
        if then.version != now.version or not 0 <= then.ctime <= self.began:
            return True
        relinked = then.links != now.links
        return not relinked and now.ctime not in (then.ctime, self._restored(now.inode))
