"""Bringing staged changes into the workspace.

Each step is one atomic call and the staged files are only read. So after a kill the next run finds
fewer differences, and carries on.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator, Sequence

from jail.errors import StageError
from jail.plan.rules import ancestors, within
from jail.policy import executed
from jail.stage.changes import Change, Comparison, temporary_name
from jail.stage.store import Stored
from jail.stage.tree import Tree

CONFLICT = "the host has changed it since the stage began"
EXECUTED = "the host would execute it; name it to apply it"
SPECIAL = "only files, directories and links are applied"


class _Overtaken(Exception):
    """The host changed a file while apply was at work."""


def select(changes: list[Change], paths: Sequence[str]) -> list[Change]:
    """The changes at or below `paths`, with those that make way for them."""
    if not paths or "." in paths:
        return changes
    for path in paths:
        if not any(within(change.path, path) for change in changes):
            raise StageError(f"the stage has no change at {path}")
    new_directories = {c.path for c in changes if (c.action, c.kind) == ("added", "directory")}
    needed = {above for path in paths for above in ancestors(path)} & new_directories
    return [c for c in changes if c.path in needed or any(within(c.path, path) for path in paths)]


def objection(change: Change, paths: Sequence[str]) -> str | None:
    if change.conflict:
        return CONFLICT
    if change.kind == "special" and change.action != "deleted":
        return SPECIAL
    named = (p for p in paths if p == change.path or executed.is_hook_directory(p))
    if change.executed and not any(within(change.path, path) for path in named):
        return EXECUTED
    return None


def _unlock(stage: Stored, host: Tree, changes: list[Change]) -> None:
    """Make read-only directories writable. Their modes are saved first, in case we are killed."""
    modes = {}
    for path in {os.path.dirname(change.path) for change in changes}:
        with contextlib.suppress(OSError):
            found = host.stat(path)
            if found and stat.S_ISDIR(found.st_mode) and not found.st_mode & stat.S_IWUSR:
                modes[path] = found.st_mode
    if modes:
        stage.facts["unlocked"] = modes
        stage.save()
    for path, mode in modes.items():
        with contextlib.suppress(OSError):
            host.chmod(path, stat.S_IMODE(mode) | stat.S_IWUSR)


def relock(stage: Stored, host: Tree) -> None:
    """Undo `_unlock`, this run's or a killed one's."""
    if modes := stage.facts.pop("unlocked", None):
        for path, mode in modes.items():
            with contextlib.suppress(OSError):
                if (found := host.stat(path)) and found.st_mode == mode | stat.S_IWUSR:
                    host.chmod(path, stat.S_IMODE(mode))
        stage.save()


def perform(
    stage: Stored, trees: Comparison, changes: list[Change]
) -> Iterator[tuple[Change, str | None]]:
    """Yields each change with why it failed, or None."""
    directories, temporary = [], temporary_name(stage)
    _unlock(stage, trees.host, changes)
    for change in changes:
        try:
            with trees.host.parent(change.path) as (directory, name):
                _one(trees, change, directory, name, temporary)
        except _Overtaken:
            yield change, CONFLICT
        except OSError as error:
            kept = error.errno == errno.ENOTEMPTY
            yield change, "it holds files that were left" if kept else os.strerror(error.errno or 0)
        else:
            directories += [change] * (change.kind == "directory" and change.action != "deleted")
            yield change, None
    relock(stage, trees.host)
    for change in reversed(directories):  # Last, as a mode may shut us out.
        with contextlib.suppress(OSError):
            trees.host.chmod(change.path, change.mode)


def _one(trees: Comparison, change: Change, directory: int, name: str, temporary: str) -> None:
    if change.action == "deleted":
        if change.kind != "directory" and not trees.baseline.is_as_seen(change.path):
            raise _Overtaken
        (os.rmdir if change.kind == "directory" else os.unlink)(name, dir_fd=directory)
    elif change.kind == "directory" and change.action == "added":
        os.mkdir(name, 0o700, dir_fd=directory)
        _keep_owner(directory, name, ".")
    elif change.kind == "directory":
        trees.host.chmod(change.path, change.mode | 0o700)
    else:
        _replace(trees, change, directory, name, temporary)


def _replace(trees: Comparison, change: Change, directory: int, name: str, temporary: str) -> None:
    before = trees.host.stat(change.path)
    if before and change.action == "added":  # What it was to replace has been left in place.
        raise OSError(errno.EEXIST, "")
    with contextlib.suppress(FileNotFoundError):
        os.unlink(temporary, dir_fd=directory)
    try:
        if change.kind == "link":
            os.symlink(trees.staged.link(change.path), temporary, dir_fd=directory)
        else:
            fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory)
            with open(fd, "wb"), trees.staged.open(change.path) as staged:
                _copy(staged.fileno(), fd)
                os.fchmod(fd, change.mode)
                os.fsync(fd)
        _keep_owner(directory, temporary, name if before else ".")
        if not trees.baseline.is_as_seen(change.path):
            raise _Overtaken
        os.rename(temporary, name, src_dir_fd=directory, dst_dir_fd=directory)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary, dir_fd=directory)
        raise


def _copy(source: int, target: int) -> None:
    """Holes stay holes: a file that cost the jail nothing must not fill the disk."""
    size, at = os.fstat(source).st_size, 0
    while at < size:
        try:
            at = os.lseek(source, at, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break
        length = min(os.lseek(source, at, os.SEEK_HOLE) - at, 1 << 20)
        at += os.pwrite(target, os.pread(source, length, at), at)
    os.ftruncate(target, size)


def _keep_owner(directory: int, name: str, model: str) -> None:
    if os.geteuid() == 0:
        found = os.lstat(model, dir_fd=directory)
        os.chown(name, found.st_uid, found.st_gid, dir_fd=directory, follow_symlinks=False)
