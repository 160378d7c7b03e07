"""Facts about the host. Every question is recorded, so a plan knows when it has gone stale."""

import os
import pwd
import stat
from collections.abc import Callable
from typing import NamedTuple

from jail import places
from jail.errors import ProfileError
from jail.plan.snapshot import Snapshot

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


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str


class Host:
    """A read-only view of this machine, as the caller sees it."""

    def __init__(self) -> None:
        self._files, self._budget = Snapshot(), _MAX_COMPONENTS
        self._resolved = {"/": Resolved("/", stat.S_IFDIR, ())}
        self._variables = {name: os.environ.get(name) for name in _PLACE_VARIABLES}
        self.uid = os.getuid()
        self.home = self.resolve(places.home()).path
        self.config_home = places.config_home()
        self.state_dir = os.path.abspath(places.state_dir())
        # The one in use, and the default one, which other callers may be using.
        self.state_dirs = tuple(dict.fromkeys([self.state_dir, f"{self.home}/.local/state/jail"]))

    def unchanged(self) -> bool:
        return (
            self.uid == os.getuid()
            and all(os.environ.get(name) == value for name, value in self._variables.items())
            and not self._files.changed()
        )

    def variable(self, name: str) -> str | None:
        return self._variables.setdefault(name, os.environ.get(name))

    def search_path(self) -> list[str]:
        """The absolute directories of the caller's PATH."""
        entries = (self.variable("PATH") or "").split(":")
        return [os.path.normpath(entry) for entry in entries if entry.startswith("/")]

    def account(self, user: str | None) -> Account:
        if user is not None:
            return self._named_account(user)
        try:
            name = pwd.getpwuid(self.uid).pw_name
        except KeyError:
            name = "jail"
        return Account(name, self.uid, os.getgid(), (), places.account_home(self.uid))

    def _named_account(self, user: str) -> Account:
        if self.uid != 0:
            raise ProfileError("--user needs root")
        try:
            entry = pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
        except (KeyError, OverflowError):
            raise ProfileError(f"--user: there is no user {user!r}") from None
        groups = tuple(os.getgrouplist(entry.pw_name, entry.pw_gid))
        return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, groups, entry.pw_dir)

    def resolve(self, path: str) -> Resolved:
        """Follow an absolute path as the kernel would, noting each link."""
        if path not in self._resolved:
            self._resolved[path] = walk(self._spend(path), self._files.mode, self._readlink)
        return self._resolved[path]

    def exists(self, path: str) -> bool:
        """Whether anything has this name. Its directories must not be links."""
        return bool(self._files.mode(path))

    def _spend(self, path: str) -> str:
        self._budget -= path.count("/") + 1
        if self._budget < 0:
            raise ProfileError(f"the workspace has too many links to follow, near {path[:200]}")
        return path

    def _readlink(self, path: str) -> str:
        try:
            return self._spend(os.readlink(path))
        except OSError:  # Replaced since the lstat: let it resolve to nothing, as a loop does.
            return path

    @property
    def barred(self) -> set[str]:
        """What could not be looked into, for want of permission."""
        return self._files.barred

    def read(self, path: str, limit: int = 1 << 16, offset: int = 0) -> bytes:
        """Part of a regular file, or nothing. Safe on a file that jailed code controls."""
        found = self.resolve(path)
        if not found.is_file:
            return b""
        self._files.note_content(found.path)
        try:
            fd = os.open(found.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY)
            try:
                return os.pread(fd, limit, offset)
            finally:
                os.close(fd)
        except PermissionError:
            self.barred.add(found.path)
            return b""
        except (OSError, OverflowError):
            return b""

    def names(self, directory: str, limit: int = 1024) -> list[str]:
        found = self.resolve(directory)
        if not found.is_dir:
            return []
        self._files.note_content(found.path)
        try:
            with os.scandir(found.path) as entries:
                return sorted(entry.name for entry, _ in zip(entries, range(limit), strict=False))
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
