"""Reading an overlay's upper directory as a list of changes. Both trees may be hostile.

A deletion is a 0:0 character device, and a directory that was replaced carries an `opaque`
attribute. Only what changed is visited, and no link is followed in either tree.
"""

import contextlib
import functools
import io
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from jail.errors import StageError
from jail.linux.mounts import open_path
from jail.policy import executed
from jail.stage.store import Stored

MAX_DEPTH = 200
_MOVED = -1  # In place of a ctime: at or below a directory that the host moved during the run.
Kind = Literal["file", "directory", "link", "special"]
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}


@dataclass(frozen=True, kw_only=True)
class Change:
    """One staged change. A path whose kind changed is a deletion and then an addition."""

    path: str
    action: Literal["added", "changed", "deleted"]
    kind: Kind
    mode: int
    old_mode: int | None = None
    executed: bool = False
    """The host would run it, or what it says, without being asked."""
    conflict: bool = False
    """The host has changed this path since the stage began."""


def kind_of(found: os.stat_result) -> Kind:
    return _KINDS.get(stat.S_IFMT(found.st_mode), "special")


def temporary_name(stage: Stored) -> str:
    return f".jail-apply-{stage.id}"


class Tree:
    """Paths below one directory, none of them reached through a link."""

    def __init__(self, top: str) -> None:
        self._top = top

    @contextlib.contextmanager
    def parent(self, path: str) -> Iterator[tuple[int, str]]:
        directory, _, name = f"{self._top}/{path or '.'}".rpartition("/")
        fd = open_path(f"{directory}/.")
        try:
            yield fd, name
        finally:
            os.close(fd)

    @contextlib.contextmanager
    def _descriptor(self, path: str, flags: int) -> Iterator[int]:
        with self.parent(path) as (directory, name):
            fd = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory)
        try:
            yield fd
        finally:
            os.close(fd)

    def stat(self, path: str) -> os.stat_result | None:
        try:
            with self.parent(path) as (directory, name):
                return os.lstat(name, dir_fd=directory)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def names(self, path: str) -> list[str]:
        with self._descriptor(path, os.O_DIRECTORY) as fd:
            return sorted(os.listdir(fd))

    def is_opaque(self, path: str) -> bool:
        with self._descriptor(path, os.O_DIRECTORY) as fd:
            name = "user.overlay.opaque"
            return name in os.listxattr(fd) and os.getxattr(fd, name) == b"y"

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[io.BufferedReader]:
        with self._descriptor(path, os.O_RDONLY) as fd, open(fd, "rb", closefd=False) as file:
            yield file

    def link(self, path: str) -> str:
        with self.parent(path) as (directory, name):
            return os.readlink(name, dir_fd=directory)

    def chmod(self, path: str, mode: int) -> None:
        with self._descriptor(path, os.O_PATH) as fd:
            if not stat.S_ISLNK(os.fstat(fd).st_mode):
                os.chmod(f"/proc/self/fd/{fd}", mode)


def _mark(found: os.stat_result) -> list[int]:
    """What must not have moved on the host. A directory's time moves with each name in it."""
    if stat.S_ISDIR(found.st_mode):
        return [found.st_mode, 0]
    return [found.st_mode, found.st_ctime_ns, found.st_nlink, *_version(found)]


def _version(found: os.stat_result) -> tuple[int, ...]:
    """Without the ctime, which moves when apply replaces another hard link to the file."""
    return found.st_ino, found.st_mode, found.st_size, found.st_mtime_ns


def _lacking(found: os.stat_result) -> int:
    """The permissions that reading it needs and it has not."""
    return {"directory": 0o500, "file": 0o400}.get(kind_of(found), 0) & ~found.st_mode


class Comparison:
    """With `locked`, the jail has gone, so files that it made unreadable can be opened up."""

    def __init__(self, stage: Stored, *, locked: bool) -> None:
        self._stage, self._locked = stage, locked
        self.staged, self.host = Tree(os.path.realpath(stage.upper)), Tree(stage.facts["workspace"])
        self._marks: dict[str, list[int]] = {}
        self._versions: dict[str, tuple[int, ...]] = {}

    def changes(self) -> list[Change]:
        """In an order in which they can be applied."""
        try:
            self._open_up("", os.lstat(self._stage.upper))
            found = list(self._directory("", on_host=True, opaque=False))
        except OSError as error:
            raise StageError(f"cannot read stage {self._stage.id}: {error}") from None
        if self._locked and "host" not in self._stage.facts:
            self._stage.facts["host"] = self._marks
            self._stage.save()
        return found

    def _open_up(self, path: str, found: os.stat_result) -> int:
        """Returns the mode that the command gave it, less any set-id bit."""
        modes = self._stage.facts.setdefault("modes", {})
        if self._locked and _lacking(found):
            self._open_all(modes)
        return int(modes.get(path, found.st_mode)) & 0o1777

    def _open_all(self, modes: dict[str, int]) -> None:
        """A level at a time, since the true modes are saved first and there may be very many."""
        level = {"": os.lstat(self._stage.upper)}
        for _ in range(MAX_DEPTH + 2):
            if shut := {path: found for path, found in level.items() if _lacking(found)}:
                modes.update((path, found.st_mode) for path, found in shut.items())
                self._stage.save()
            for path, found in shut.items():
                self.staged.chmod(path, stat.S_IMODE(found.st_mode) | _lacking(found))
            directories = [path for path, found in level.items() if kind_of(found) == "directory"]
            below = (os.path.join(d, name) for d in directories for name in self.staged.names(d))
            level = {path: entry for path in below if (entry := self.staged.stat(path))}

    def _on_host(self, path: str) -> os.stat_result | None:
        """Also notes what was there. A move or chmod changes only a directory's own ctime."""
        if old := self.host.stat(path):
            self._marks[path], self._versions[path] = _mark(old), _version(old)
            moved = self._stage.facts["began_ns"] < old.st_ctime_ns != old.st_mtime_ns
            above = self._marks.get(os.path.dirname(path), [])
            if _MOVED in above or (moved and kind_of(old) == "directory"):
                self._marks[path][1] = _MOVED
        return old

    def is_as_compared(self, path: str) -> bool:
        now = self.host.stat(path)
        return now is None or _version(now) == self._versions.get(path)

    @functools.cached_property
    def _executed(self) -> list[str]:
        """What git's settings lead to, and what the host's own links such as `.envrc` do."""
        top = self._stage.facts["workspace"]
        names = executed.FILES + executed.DIRECTORIES
        real = {os.path.relpath(os.path.realpath(f"{top}/{name}"), top) for name in names}
        return [*self._stage.facts["executed"], *real.difference(names)]

    def _is_executed(self, path: str, action: str, kind: Kind) -> bool:
        if kind == "link" and action != "deleted" and ".git" in self.staged.link(path).split("/"):
            return True  # It would lead people to files that are not flagged there.
        return kind != "directory" and executed.matches(path, self._executed)

    def _directory(self, path: str, *, on_host: bool, opaque: bool) -> Iterator[Change]:
        if path.count("/") >= MAX_DEPTH:
            raise StageError(
                f"stage {self._stage.id} is over {MAX_DEPTH} directories deep; discard it"
            )
        opaque = opaque or (bool(path) and self.staged.is_opaque(path))
        names, prefix = self.staged.names(path), path and f"{path}/"
        if on_host and opaque:
            for name in sorted(set(self.host.names(path)) - {*names, temporary_name(self._stage)}):
                yield from self._deletion(prefix + name)
        for name in names:
            yield from self._entry(prefix + name, on_host, opaque)

    def _entry(self, path: str, on_host: bool, opaque: bool) -> Iterator[Change]:
        new, old = self.staged.stat(path), self._on_host(path) if on_host else None
        if new is None:
            return
        is_whiteout = stat.S_ISCHR(new.st_mode) and new.st_rdev == 0
        same_kind = old is not None and stat.S_IFMT(old.st_mode) == stat.S_IFMT(new.st_mode)
        if old and (is_whiteout or not same_kind):
            yield from self._deletion(path)
        if is_whiteout:
            return
        mode = self._open_up(path, new)
        if not (old and same_kind):
            yield self._change(path, "added", new, mode, old)
        elif mode != old.st_mode & 0o1777 or not self._same_content(path, new, old):
            yield self._change(path, "changed", new, mode, old)
        if kind_of(new) == "directory":
            yield from self._directory(path, on_host=same_kind, opaque=opaque)

    def _deletion(self, path: str) -> Iterator[Change]:
        if (old := self._on_host(path)) and path.count("/") < MAX_DEPTH:
            for name in self.host.names(path) if kind_of(old) == "directory" else ():
                yield from self._deletion(f"{path}/{name}")
            yield self._change(path, "deleted", old, old.st_mode & 0o1777, old)

    def _same_content(self, path: str, new: os.stat_result, old: os.stat_result) -> bool:
        if kind_of(new) != "file":
            return kind_of(new) != "link" or self.staged.link(path) == self.host.link(path)
        if new.st_size != old.st_size:
            return False
        with (
            contextlib.suppress(PermissionError),
            self.staged.open(path) as a,
            self.host.open(path) as b,
        ):
            while (chunk := a.read(1 << 20)) == b.read(1 << 20):
                if not chunk:
                    return True
        return False

    def _change(
        self,
        path: str,
        action: Literal["added", "changed", "deleted"],
        subject: os.stat_result,
        mode: int,
        old: os.stat_result | None,
    ) -> Change:
        kind = kind_of(subject)
        return Change(
            path=path,
            action=action,
            kind=kind,
            mode=mode,
            old_mode=old.st_mode & 0o1777 if old and action == "changed" else None,
            executed=self._is_executed(path, action, kind),
            conflict=self._conflicts(path, subject, mode, old),
        )

    def _conflicts(
        self, path: str, subject: os.stat_result, mode: int, old: os.stat_result | None
    ) -> bool:
        """`host` records what the host had when the jail closed; times cover the run itself."""
        then = self._stage.facts.get("host", self._marks).get(path, [])
        if old is None:  # Gone: the host's doing, unless it was an apply making way for a new kind.
            same_kind = bool(then) and stat.S_IFMT(then[0]) == stat.S_IFMT(subject.st_mode)
            return same_kind and kind_of(subject) != "directory"
        if kind_of(old) == "directory":
            if not (then and stat.S_ISDIR(then[0])):
                return False
            half_applied = then[0] & 0o1777 != mode != old.st_mode & 0o1777 == mode | 0o700
            return _MOVED in then or (then != _mark(old) and not half_applied)
        now = _mark(old)
        relinked = then[2:3] != now[2:3] and then[3:] == now[3:]  # That too moves the ctime.
        if then[:2] != now[:2] and not relinked:
            return True
        return bool(then[1] == _MOVED or then[1] > self._stage.facts["began_ns"])
