"""Getting into the user's own directories for a moment, after a command has closed them."""

import contextlib
import os
import stat
from typing import Self

from jail.linux.tree import Tree

_HOST = Tree("")


class OpenedDirectories:
    """At the end of the `with` block each has its mode again, unless someone has set one since."""

    def __init__(self, rights: int = stat.S_IRWXU) -> None:
        self._rights = rights
        self.real_modes: dict[str, int] = {}  # Take a path out to leave that directory as it is.
        self._opened_at: dict[str, int] = {}

    def open(self, path: str) -> None:
        """`path` is absolute. If it cannot be opened, the next use of it says why."""
        with contextlib.suppress(OSError):
            found = _HOST.stat(path)
            if found and stat.S_ISDIR(found.st_mode) and ~found.st_mode & self._rights:
                _HOST.chmod(path, stat.S_IMODE(found.st_mode) | self._rights)
                self.real_modes[path] = found.st_mode
                self._opened_at[path] = os.lstat(path).st_ctime_ns

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for path, mode in sorted(self.real_modes.items(), reverse=True):
            with contextlib.suppress(OSError):
                found = os.lstat(path)
                # A new entry moves both times, and a chmod to the mode that it has only the ctime.
                is_set = found.st_ctime_ns not in (self._opened_at[path], found.st_mtime_ns)
                if found.st_mode == mode | self._rights and not is_set:
                    _HOST.chmod(path, stat.S_IMODE(mode))
