"""Making a directory of an overlay's lower layer movable, with no right that a command lacks."""

import contextlib
import errno
import os
import stat

from jail.features.renames.messages import OWN_RENAME, CopyUp
from jail.linux import forks
from jail.linux.descriptors import close_all
from jail.linux.libc import syscall
from jail.linux.loop import Loop

_AT_FDCWD, _RENAME_NOREPLACE = -100, 1


def copy_up(loop: Loop, request: CopyUp, fds: list[int]) -> None:
    """A child does the copying, under the jail's limits. The rename goes on when that exits."""

    def work() -> None:
        old, new = request.old.rstrip(b"/"), request.new.rstrip(b"/")
        if os.stat(os.path.dirname(old)).st_dev == os.stat(os.path.dirname(new)).st_dev:
            for path in (old, new) if request.swaps else (old,):
                _make_movable(path)

    with contextlib.suppress(OSError):  # Unanswered, the call fails as it would without help.
        loop.watch_child(forks.start("jail-copier", work, fds[:1]))
    close_all(fds)


def _rename(old: bytes, new: bytes, flags: int = 0) -> None:
    syscall("renameat2", _AT_FDCWD, old, _AT_FDCWD, new, flags, OWN_RENAME)


def _spare_name(path: bytes) -> bytes:
    return os.path.dirname(path) + b"/.jail-moving-" + os.urandom(6).hex().encode()


def _is_in_lower_layer(path: bytes) -> bool:
    """Overlayfs says EXDEV before it sees that the new name is taken, so nothing moves."""
    taken = _spare_name(path)
    os.mkdir(taken, 0o700)
    try:
        os.mkdir(taken + b"/full")
        _rename(path, taken)
    except OSError as error:
        return error.errno == errno.EXDEV
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(taken + b"/full")
        os.rmdir(taken)
    return False


def _make_movable(top: bytes) -> None:
    """Replace a directory of the lower layer with an equal one that is wholly in the upper."""
    if not stat.S_ISDIR(os.lstat(top).st_mode) or not _is_in_lower_layer(top):
        return
    directories = [(top, os.lstat(top))]
    # First all that is slow or can fill the disk, while every file still has its name.
    for directory, _ in directories:
        for name in os.listdir(directory):
            found = os.lstat(path := directory + b"/" + name)
            if stat.S_ISDIR(found.st_mode):
                if found.st_dev != directories[0][1].st_dev:  # A grant or a cover. It cannot move.
                    return
                directories.append((path, found))
            else:  # Any change copies a file up. On a cover this fails, and nothing has moved.
                os.utime(path, ns=(found.st_atime_ns, found.st_mtime_ns), follow_symlinks=False)
    for directory, found in reversed(directories):
        _rebuild(directory, found)


def _rebuild(directory: bytes, found: os.stat_result) -> None:
    fresh, moved = _spare_name(directory), []
    os.mkdir(fresh, 0o700)
    try:
        if not found.st_mode & stat.S_IWUSR:
            os.chmod(directory, 0o700)
        for name in os.listdir(directory):
            _move(directory, fresh, name)
            moved.append(name)
        _rename(fresh, directory)
    except OSError:
        for name in moved:
            _move(fresh, directory, name)
        os.rmdir(fresh)
        raise
    finally:
        os.chmod(directory, stat.S_IMODE(found.st_mode) & ~stat.S_ISUID)
        os.utime(directory, ns=(found.st_atime_ns, found.st_mtime_ns))


def _move(source: bytes, target: bytes, name: bytes) -> None:
    """A directory must be writable to change its parent."""
    old, new = source + b"/" + name, target + b"/" + name
    mode = os.lstat(old).st_mode
    is_locked = stat.S_ISDIR(mode) and not mode & stat.S_IWUSR
    if is_locked:
        os.chmod(old, 0o700)
    _rename(old, new, _RENAME_NOREPLACE)
    if is_locked:
        os.chmod(new, stat.S_IMODE(mode))
