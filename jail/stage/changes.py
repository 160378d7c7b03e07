"""Reading an overlay's upper directory as a list of changes. Both trees may be hostile.

A deletion is a 0:0 character device, and a directory that was replaced carries an `opaque`
attribute. Only what changed is visited, and no link is followed in either tree.
"""

import contextlib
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
    return [found.st_mode, 0 if stat.S_ISDIR(found.st_mode) else found.st_ctime_ns]


class Comparison:
    """With `locked`, the jail has gone, so files that it made unreadable can be opened up."""

    def __init__(self, stage: Stored, *, locked: bool) -> None:
        self._stage, self._locked = stage, locked
        self.staged, self.host = Tree(os.path.realpath(stage.upper)), Tree(stage.facts["workspace"])
        self._marks: dict[str, list[int]] = {}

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
        needed = {"directory": 0o500, "file": 0o400}.get(kind_of(found), 0)
        if self._locked and found.st_mode & needed != needed:
            modes[path] = found.st_mode
            self._stage.save()
            self.staged.chmod(path, stat.S_IMODE(found.st_mode) | needed)
        return int(modes.get(path, found.st_mode)) & 0o1777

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
        new, old = self.staged.stat(path), self.host.stat(path) if on_host else None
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
        if (old := self.host.stat(path)) and path.count("/") < MAX_DEPTH:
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
        if old:
            self._marks[path] = _mark(old)
        kind = kind_of(subject)
        return Change(
            path=path,
            action=action,
            kind=kind,
            mode=mode,
            old_mode=old.st_mode & 0o1777 if old and action == "changed" else None,
            executed=kind != "directory" and executed.matches(path, self._stage.facts["executed"]),
            conflict=self._conflicts(path, subject, old),
        )

    def _conflicts(self, path: str, subject: os.stat_result, old: os.stat_result | None) -> bool:
        """`host` records what the host had when the jail closed; times cover the run itself."""
        recorded = self._stage.facts.get("host")
        then = (recorded or {}).get(path, [])
        if old is None:  # Gone: the host's doing, unless it was an apply making way for a new kind.
            return bool(then) and stat.S_IFMT(then[0]) == stat.S_IFMT(subject.st_mode)
        if kind_of(old) == "directory":
            return bool(then) and stat.S_ISDIR(then[0]) and then != _mark(old)
        moved = recorded is not None and then != _mark(old)
        return moved or old.st_ctime_ns > int(self._stage.facts["began_ns"])
