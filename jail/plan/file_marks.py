"""Remembering paths, to learn cheaply which of them have changed."""

import os
import stat
import time
from collections.abc import Callable

Mark = tuple[int, ...] | None  # Type, device, inode, ctime and size. None if nothing is there.

# Some filesystems count whole seconds, and the others tick every few milliseconds.
_SETTLED_NS = 50_000_000
_SETTLED_WHOLE_SECONDS_NS = 2_500_000_000


def _mark_of(found: os.stat_result, content: bool) -> Mark:
    # A link that is replaced may reuse its inode, so its time always counts.
    changed = found.st_ctime_ns if content or stat.S_ISLNK(found.st_mode) else 0
    size = found.st_size if content else 0
    return stat.S_IFMT(found.st_mode), found.st_dev, found.st_ino, changed, size


def is_settled(ctime_ns: int) -> bool:
    """Whether a further change would give the file another ctime."""
    wait = _SETTLED_NS if ctime_ns % 10**9 else _SETTLED_WHOLE_SECONDS_NS
    return time.time_ns() - ctime_ns > wait


class FileMarks:
    """Names in a directory are looked at again only when that directory's own time has moved."""

    def __init__(self, lstat: Callable[[str], os.stat_result] | None = None) -> None:
        self._lstat = lstat or os.lstat
        self.barred: set[str] = set()  # Paths whose permissions kept us from looking.
        self._modes: dict[str, int] = {}
        self._names: dict[str, dict[str, Mark]] = {}
        self._directories: dict[str, Mark] = {}
        self._contents: dict[str, Mark] = {}

    def _mark(self, path: str, content: bool) -> Mark:
        try:
            return _mark_of(self._lstat(path), content)
        except OSError:
            return None

    def mode(self, path: str) -> int:
        """Remember which file `path` names, and return its mode, or 0 if there is none."""
        if path not in self._modes:
            directory, mark, self._modes[path] = path.rpartition("/")[0] or "/", None, 0
            try:
                found = self._lstat(path)
                mark, self._modes[path] = _mark_of(found, False), found.st_mode
            except PermissionError:
                self.barred.add(directory)
                self._contents[directory] = self._mark(directory, True)
            except OSError:
                pass
            self._names.setdefault(directory, {})[path] = mark
        return self._modes[path]

    def note_content(self, path: str) -> None:
        if self.mode(path) and path not in self._contents:
            self._contents[path] = self._mark(path, True)

    def changed(self) -> list[str]:
        found = [path for path, mark in self._contents.items() if self._mark(path, True) != mark]
        for directory, names in self._names.items():
            if directory in self._contents and not found:  # It has just been looked at.
                now = self._contents[directory]
            else:
                now = self._mark(directory + "/.", True)
            if self._directories.get(directory, ()) == now:
                continue
            settled = now is None or is_settled(now[3])
            differing = [path for path, mark in names.items() if self._mark(path, False) != mark]
            if settled and not differing:
                self._directories[directory] = now
            found += differing
        return list(dict.fromkeys(found))
