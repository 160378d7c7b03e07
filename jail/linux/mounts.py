"""The descriptor-based mount API: see open_tree(2), move_mount(2) and mount_setattr(2)."""

import errno
import os
import struct

from jail.linux.descriptors import closing
from jail.linux.libc import syscall

RDONLY, NOSUID, NODEV, NOEXEC = 1, 2, 4, 8
NOTHING_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)  # For an open that follows no link.

_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_EMPTY_PATHS = 0x4 | 0x40
_FSCONFIG_SET_FLAG, _FSCONFIG_SET_STRING, _FSCONFIG_CMD_CREATE = 0, 1, 6
_FSCONFIG_CMD_RECONFIGURE, _FSPICK_CLOEXEC, _FSPICK_EMPTY_PATH = 7, 1, 8
_RESOLVE_NO_XDEV, _RESOLVE_NO_SYMLINKS = 0x1, 0x4
_UMOUNT_NOFOLLOW = 0x8
_RESOLVE_NO_MAGICLINKS, _RESOLVE_IN_ROOT, _RESOLVE_CACHED = 0x2, 0x10, 0x20
_MS_PRIVATE, _MNT_DETACH = 1 << 18, 2
_PATH_ONLY = os.O_PATH | os.O_NOFOLLOW | os.O_CLOEXEC
_OPEN_HOW = struct.pack("QQQ", _PATH_ONLY, 0, _RESOLVE_NO_SYMLINKS)
_ON_THIS_MOUNT = struct.pack("QQQ", _PATH_ONLY, 0, _RESOLVE_NO_XDEV)


def open_path(path: str, dir_fd: int = _AT_FDCWD) -> int:
    """An O_PATH descriptor for `path` itself. A link in any earlier component gives ELOOP."""
    return syscall("openat2", dir_fd, os.fsencode(path), _OPEN_HOW, len(_OPEN_HOW), about=path)


def open_directory_in(root: int, path: bytes, *, cached: bool = False) -> int:
    """An O_PATH descriptor, with `root` for `/`. If `cached`, EAGAIN stands for any wait."""
    resolve = _RESOLVE_IN_ROOT | _RESOLVE_NO_MAGICLINKS | (_RESOLVE_CACHED if cached else 0)
    how = struct.pack("QQQ", os.O_PATH | os.O_DIRECTORY | os.O_CLOEXEC, 0, resolve)
    return syscall("openat2", root, path, how, len(how))


def is_mount_point(name: str, dir_fd: int) -> bool:
    try:
        os.close(syscall("openat2", dir_fd, os.fsencode(name), _ON_THIS_MOUNT, len(_ON_THIS_MOUNT)))
    except OSError as error:
        if error.errno == errno.EXDEV:
            return True
        raise
    return False


def mount_id(fd: int, proc: int) -> int:
    """`proc` is a /proc that has this process."""
    with open(os.open(f"self/fdinfo/{fd}", os.O_RDONLY, dir_fd=proc), "rb") as facts:
        return next(int(line.split()[1]) for line in facts if line.startswith(b"mnt_id:"))


def stacked_on_tmpfs(pid: int) -> dict[int, int]:
    """The ids of that process's mounts that lie right on top of a tmpfs, each with its device."""
    with open(f"/proc/{pid}/mountinfo", "rb") as lines:
        rows = [line.split(b" ") for line in lines]
    devices = {(row[0], row[4]): row[2].split(b":") for row in rows if row[-3] == b"tmpfs"}
    beneath = {int(row[0]): devices.get((row[1], row[4])) for row in rows}
    return {top: os.makedev(*map(int, device)) for top, device in beneath.items() if device}


def open_tree(fd: int) -> int:
    """A detached copy of the mounts at `fd`."""
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_EMPTY_PATH | _AT_RECURSIVE
    return syscall("open_tree", fd, b"", flags)


def move_mount(tree: int, target: int) -> None:
    syscall("move_mount", tree, b"", target, b"", _MOVE_MOUNT_EMPTY_PATHS)


def make_root_here() -> None:
    """Make the current directory, a mount, the whole namespace's root, and drop the old one."""
    syscall("pivot_root", b".", b".")
    syscall("umount2", b".", _MNT_DETACH)
    os.chdir("/")


def mount_setattr(fd: int, attributes: int, *, recursive: bool = True) -> None:
    """Add attributes, and stop later host mounts from arriving without them."""
    attr = struct.pack("QQQQ", attributes, 0, _MS_PRIVATE, 0)
    flags = _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    syscall("mount_setattr", fd, b"", flags, attr, len(attr))


def make_writable(fd: int) -> None:
    attr = struct.pack("QQQQ", 0, RDONLY, 0, 0)
    syscall("mount_setattr", fd, b"", _AT_EMPTY_PATH, attr, len(attr))


def honour_set_id(fd: int) -> None:
    attr = struct.pack("QQQQ", 0, NOSUID, 0, 0)
    syscall("mount_setattr", fd, b"", _AT_EMPTY_PATH, attr, len(attr))


def detach(path: str) -> None:
    """No link is followed."""
    directory, name = os.path.split(path)
    with closing(open_path(f"{directory}/.")) as fd:
        os.fchdir(fd)
    syscall("umount2", os.fsencode(name), _MNT_DETACH | _UMOUNT_NOFOLLOW)
    os.chdir("/")


def pick(fd: int) -> int:
    """A handle on the filesystem of this mount, for `forget_names`."""
    return syscall("fspick", fd, b"", _FSPICK_CLOEXEC | _FSPICK_EMPTY_PATH)


def forget_names(picked: int, *, is_read_only: bool) -> None:
    """Have an overlay look its names up again, so that it shows what has changed beneath it."""
    if is_read_only:  # Or it would take this for a request to become writable.
        syscall("fsconfig", picked, _FSCONFIG_SET_FLAG, b"ro", None, 0)
    syscall("fsconfig", picked, _FSCONFIG_CMD_RECONFIGURE, None, None, 0)


def fsmount(filesystem: str, **options: str | None) -> int:
    """A detached mount of a new filesystem. An option of None is a flag."""
    with closing(syscall("fsopen", filesystem.encode(), 1, about=filesystem)) as context:
        for key, value in options.items():
            command = _FSCONFIG_SET_FLAG if value is None else _FSCONFIG_SET_STRING
            text = None if value is None else os.fsencode(value)
            syscall("fsconfig", context, command, key.encode(), text, 0, about=key)
        syscall("fsconfig", context, _FSCONFIG_CMD_CREATE, None, None, 0, about=filesystem)
        return syscall("fsmount", context, 1, NOSUID | NODEV, about=filesystem)
