"""Facts about the host. Every question is recorded, so a plan knows when it has gone stale."""

import contextlib
import itertools
import os
import stat
from collections.abc import Callable
from typing import NamedTuple

from jail.errors import ProfileError
from jail.plan.file_marks import FileMarks
from jail.plan.machine import Account as Account, Machine

_MAX_LINKS = 40
_MAX_COMPONENTS = 200_000  # In one plan, which no timeout covers.
# The variables behind the `places` that a Host starts from.
_PLACE_VARIABLES = ("HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "STATE_DIRECTORY")


class Resolved(NamedTuple):
    path: str  # Has no link in it.
    mode: int  # 0 if nothing is there.
    links: tuple[tuple[str, str], ...]  # Each link passed on the way, with its text.

    @property
    def is_dir(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_program(self) -> bool:
        return self.is_file and bool(self.mode & 0o111)


class Host:
    """A read-only view of this machine, as the caller sees it."""

    def __init__(self, machine: Machine | None = None) -> None:
        self.machine = machine or Machine()  # What is asked of it directly is not recorded.
        self._files, self._budget = FileMarks(self.machine.lstat), _MAX_COMPONENTS
        self.barred = self._files.barred  # What could not be looked into, for want of permission.
        self._resolved = {"/": Resolved("/", stat.S_IFDIR, ())}
        self._variables = {name: self.machine.variable(name) for name in _PLACE_VARIABLES}
        self._prefixed: dict[tuple[str, ...], list[str]] = {}
        # Too slow for `unchanged`. Each must still be true when a kept plan is launched again.
        self.launch_checks: list[Callable[[], bool]] = []
        self.uid = self.machine.uid()
        home, self.config_home, self.state_dir = self.machine.places()
        self.home = self.resolve(home).path
        # The one in use, and the default one, which other callers may be using.
        self.state_dirs = tuple(dict.fromkeys([self.state_dir, f"{self.home}/.local/state/jail"]))

    def unchanged(self) -> bool:
        return (
            self.uid == self.machine.uid()
            and all(self.machine.variable(name) == value for name, value in self._variables.items())
            and all(self._named(prefixes) == names for prefixes, names in self._prefixed.items())
            and not self._files.changed()
        )

    def variable(self, name: str) -> str | None:
        return self._variables.setdefault(name, self.machine.variable(name))

    def variable_names(self, prefixes: tuple[str, ...]) -> list[str]:
        """The names that start with one of these upper-case prefixes, in either case."""
        return self._prefixed.setdefault(prefixes, self._named(prefixes))

    def _named(self, prefixes: tuple[str, ...]) -> list[str]:
        return [name for name in self.machine.variable_names() if name.upper().startswith(prefixes)]

    def search_path(self) -> list[str]:
        """The absolute directories of the caller's PATH."""
        entries = (self.variable("PATH") or "").split(":")
        return [os.path.normpath(entry) for entry in entries if entry.startswith("/")]

    def account(self, user: str | None) -> Account:
        if user is None:
            return self.machine.own_account()
        if self.uid != 0:
            raise ProfileError("--user needs root")
        account = self.machine.account(user)
        if account is None:
            raise ProfileError(f"--user: there is no user {user!r}")
        return account

    def resolve(self, path: str) -> Resolved:
        """Follow an absolute path as the kernel would, noting each link."""
        if path not in self._resolved:
            self._resolved[path] = self._follow(self._spend(path))
        return self._resolved[path]

    def _follow(self, path: str) -> Resolved:
        """Most paths are a plain name in a directory that is known, as those on PATH are."""
        directory, _, name = path.rpartition("/")
        known = self._resolved.get(directory)
        if known and known.is_dir and name not in ("", ".", ".."):
            child = f"{known.path.rstrip('/')}/{name}"
            if not stat.S_ISLNK(mode := self._files.mode(child)):
                return Resolved(child, mode, known.links)
        return walk(path, self._files.mode, self._readlink)

    def exists(self, path: str) -> bool:
        """Whether anything has this name. Its directories must not be links."""
        return bool(self._files.mode(path))

    def mode(self, path: str) -> int:
        """As lstat gives it, or 0. The directories of `path` must not be links."""
        return self._files.mode(path)

    def depend_on_names(self, directory: str) -> None:
        """Make the plan stale once a name in `directory`, a path without links, comes or goes."""
        self._files.note_content(directory)

    def _spend(self, path: str) -> str:
        self._budget -= path.count("/") + 1
        if self._budget < 0:
            raise ProfileError(f"the workspace has too many links to follow, near {path[:200]}")
        return path

    def _readlink(self, path: str) -> str:
        try:
            return self._spend(self.machine.readlink(path))
        except OSError:  # Replaced since the lstat: let it resolve to nothing, as a loop does.
            return path

    def read(self, path: str, limit: int = 1 << 16, offset: int = 0) -> bytes:
        """Part of a regular file, or nothing. Safe on a file that jailed code controls."""
        found = self.resolve(path)
        if not found.is_file:
            return b""
        self._files.note_content(found.path)
        try:
            return self.machine.read(found.path, limit, offset)
        except PermissionError:
            self.barred.add(found.path)
            return b""
        except (OSError, OverflowError):
            return b""

    def links(self, directory: str) -> dict[str, str]:
        """The name and text of each link in `directory`, a path without links."""
        self._files.note_content(directory)
        try:
            return dict(sorted(self.machine.links(directory)))
        except OSError:
            return {}

    def regular_files(self, directory: str) -> list[str]:
        """The names of the regular files in `directory`, a path without links."""
        self._files.note_content(directory)
        try:
            return sorted(self.machine.regular_files(directory))
        except OSError:
            return []

    def names(self, directory: str, limit: int = 1024) -> list[str]:
        found = self.resolve(directory)
        if not found.is_dir:
            return []
        self._files.note_content(found.path)
        try:
            with contextlib.closing(self.machine.entries(found.path)) as entries:
                # At least one is read, to learn whether the directory is barred.
                names = [name for name, _ in itertools.islice(entries, max(limit, 1))]
            return sorted(names[:limit])
        except PermissionError:
            self.barred.add(found.path)
            return []
        except OSError:
            return []


def walk(path: str, mode_of: Callable[[str], int], text_of: Callable[[str], str]) -> Resolved:
    """Resolve `path` in the file tree that the two functions describe."""
    current, mode, pending = "", stat.S_IFDIR, path.split("/")[::-1]
    links: list[tuple[str, str]] = []
    while pending:
        name = pending.pop()
        if name == "..":
            current, mode = current.rpartition("/")[0], mode if stat.S_ISDIR(mode) else 0
        elif name not in ("", "."):
            candidate = f"{current}/{name}"
            mode = mode_of(candidate) if stat.S_ISDIR(mode) else 0
            if not stat.S_ISLNK(mode):
                current = candidate
            elif len(links) == _MAX_LINKS:
                return Resolved(candidate, 0, tuple(links))
            else:
                links.append((candidate, text := text_of(candidate)))
                current, mode = "" if text.startswith("/") else current, stat.S_IFDIR
                pending += text.split("/")[::-1]
    return Resolved(current or "/", mode, tuple(links))
