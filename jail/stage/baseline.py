"""What the host had at each staged path, and whether it has changed that since."""

import os
import stat
from typing import NamedTuple

from jail.stage.store import Stored
from jail.stage.tree import Tree

_MOVED = -1  # In place of a ctime: at or below a directory that the host moved during the run.


class _Mark(NamedTuple):
    """Stored as an array, in this order. A directory's later fields move with each name in it."""

    mode: int
    ctime: int = 0
    links: int = 0
    inode: int = 0
    size: int = 0
    mtime: int = 0

    @classmethod
    def of(cls, it: os.stat_result) -> "_Mark":
        if stat.S_ISDIR(it.st_mode):
            return cls(it.st_mode)
        return cls(it.st_mode, it.st_ctime_ns, it.st_nlink, it.st_ino, it.st_size, it.st_mtime_ns)

    @property
    def version(self) -> tuple[int, ...]:
        """Without the ctime, which moves when apply replaces another hard link to the file."""
        return self.mode, self.inode, self.size, self.mtime


class Baseline:
    """The marks kept when the jail closed show later changes; ctimes cover the run itself."""

    def __init__(self, stage: Stored, host: Tree) -> None:
        self._stage, self._host = stage, host
        self._began: int = stage.facts["began_ns"]
        self._seen: dict[str, _Mark] = {}

    def look_at(self, path: str) -> os.stat_result | None:
        """Note what the host has there now. Look at a directory before what it holds."""
        if found := self._host.stat(path):
            mark, above = _Mark.of(found), self._seen.get(os.path.dirname(path))
            # A move or chmod changes only the directory's own ctime.
            touched = self._began < found.st_ctime_ns != found.st_mtime_ns
            moved = (touched and stat.S_ISDIR(mark.mode)) or (above and above.ctime == _MOVED)
            self._seen[path] = mark._replace(ctime=_MOVED) if moved else mark
        return found

    def keep(self) -> None:
        """Store the first full look after the jail closed."""
        if "host" not in self._stage.facts:
            self._stage.facts["host"] = self._seen
            self._stage.save()

    def is_as_seen(self, path: str) -> bool:
        now, seen = self._host.stat(path), self._seen.get(path)
        return now is None or (seen is not None and _Mark.of(now).version == seen.version)

    def conflicts(
        self, path: str, subject: os.stat_result, mode: int, found: os.stat_result | None
    ) -> bool:
        """`subject` and `mode` are the staged change's; `found` is what the host has now."""
        kept = self._stage.facts.get("host", self._seen).get(path)
        if kept is None:  # The host has made it since. Two new directories can merge.
            return found is not None and not stat.S_ISDIR(found.st_mode)
        then = _Mark(*kept)
        if found is None:  # The host's doing, unless an apply was making way for a new kind.
            same_kind = stat.S_IFMT(then.mode) == stat.S_IFMT(subject.st_mode)
            return same_kind and not stat.S_ISDIR(then.mode)
        now = _Mark.of(found)
        if stat.S_ISDIR(now.mode):
            half_applied = then.mode & 0o1777 != mode != now.mode & 0o1777 == mode | 0o700
            changed = then.ctime == _MOVED or (then.mode != now.mode and not half_applied)
            return changed and stat.S_ISDIR(then.mode)
        untouched = (then.mode, then.ctime) == (now.mode, now.ctime)
        relinked = then.links != now.links and then.version == now.version
        return not (untouched or relinked) or then.ctime == _MOVED or then.ctime > self._began
