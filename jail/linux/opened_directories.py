"""Getting into the user's own directories for a moment, after a command has closed them."""

import contextlib
import stat
from typing import Self

from jail.linux.tree import Tree

_HOST = Tree("")


class OpenedDirectories:
    """At the end of the `with` block each has its mode again, unless someone has set another."""

    def __init__(self, rights: int = stat.S_IRWXU) -> None:
        self._rights = rights
        self.real_modes: dict[str, int] = {}  # Take a path out to leave that directory as it is.

    def open(self, path: str) -> None:
        """`path` is absolute. If it cannot be opened, the next use of it says why."""
        with contextlib.suppress(OSError):
            found = _HOST.stat(path)
            if found and stat.S_ISDIR(found.st_mode) and ~found.st_mode & self._rights:
                _HOST.chmod(path, stat.S_IMODE(found.st_mode) | self._rights)
                self.real_modes[path] = found.st_mode

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for path, mode in sorted(self.real_modes.items(), reverse=True):
            with contextlib.suppress(OSError):
                if (found := _HOST.stat(path)) and found.st_mode == mode | self._rights:
                    _HOST.chmod(path, stat.S_IMODE(mode))
