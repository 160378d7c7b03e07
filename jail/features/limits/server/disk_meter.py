"""A helper process that adds up a jail's files on disk whenever its launcher asks.

The launcher cannot: it is confined like a command, and must never be busy for long.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from jail.features.limits.launcher_confined.disk import LEAST_PER_FILE, Counted
from jail.features.limits.messages import DiskMeasured, DiskNotMeasured, MeasureDisk
from jail.linux import files, mappings, namespaces
from jail.linux.descriptors import closing
from jail.protocol.channel import Channel
from jail.protocol.spec import Spec, Supplied

MAX_DEPTH = 500
_DELETED = " (deleted)"
_VANISHED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESRCH)


def serve(launcher: Channel, spec: Spec, supplied: Supplied) -> None:
    stored = (supplied.layer_directory, supplied.upper_directory)
    tops = [f"{top}/{part}" for top in stored if top for part in ("upper", "work")]
    tops += filter(None, [supplied.home_directory])
    if supplied.upper_directory:  # A stage's private repositories.
        tops.append(f"{supplied.upper_directory}/git/git")
    counted, proc = Counted(spec), None
    try:
        in_state_dir = next(filter(None, (*stored, supplied.home_directory)))
        with closing(os.open(in_state_dir, os.O_PATH)) as directory:
            is_on_tmpfs = files.is_on_tmpfs(directory)
        while isinstance(request := launcher.receive()[0], MeasureDisk):
            if proc is None:
                namespaces.take_rights_over(request.init)
                proc = f"/proc/{request.init}/root/proc"
            used = _in_trees(tops) + _in_deleted_files(proc, counted)
            launcher.send(DiskMeasured(used, is_on_tmpfs))
    except OSError as error:
        launcher.offer(DiskNotMeasured(error.strerror or "it failed"))


def _cost(found: os.stat_result) -> int:
    return max(found.st_blocks * 512, LEAST_PER_FILE)


def _in_trees(tops: list[str]) -> int:
    linked: set[int] = set()
    return sum(_in_directory(top, None, linked, 0) for top in tops)


def _in_directory(name: str, parent: int | None, linked: set[int], depth: int) -> int:
    """Commands change the tree meanwhile, so it goes by descriptor and follows no link."""
    if depth > MAX_DEPTH:
        raise OSError(errno.ENAMETOOLONG, f"directories are nested more than {MAX_DEPTH} deep")
    try:
        fd = os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    except OSError as error:
        if error.errno in _VANISHED:
            return 0
        raise
    with closing(fd):
        used = 0
        for child in os.listdir(fd):
            try:
                found = os.lstat(child, dir_fd=fd)
            except FileNotFoundError:
                continue
            if stat.S_ISDIR(found.st_mode):
                used += _cost(found) + _in_directory(child, fd, linked, depth + 1)
            elif found.st_ino not in linked:
                used += _cost(found)
                if found.st_nlink > 1:
                    linked.add(found.st_ino)
        return used


def _in_deleted_files(proc: str, counted: Counted) -> int:
    """Those that are still open or mapped. A process that is not dumpable can hide its own."""
    sizes: dict[int, int] = {}
    for pid in filter(str.isdigit, os.listdir(proc)):
        with contextlib.suppress(OSError):  # It has ended, or hides.
            for inode, size in _held(f"{proc}/{pid}", counted):
                sizes[inode] = max(size, sizes.get(inode, 0))
    return sum(sizes.values())


def _held(process: str, counted: Counted) -> Iterator[tuple[int, int]]:
    for mapping in mappings.shared(process):
        if mapping.path.endswith(_DELETED) and mapping.path in counted:
            yield mapping.inode, mapping.size
    for number in os.listdir(f"{process}/fd"):
        with contextlib.suppress(FileNotFoundError):
            path = os.readlink(link := f"{process}/fd/{number}")
            if path.endswith(_DELETED) and path in counted:
                found = os.stat(link)
                if found.st_nlink == 0:
                    yield found.st_ino, _cost(found)
