"""Building the jail's file tree, by descriptor.

No path here is followed through a link, on the host or in the jail, so nothing that jailed code
planted can redirect a mount. Files and directories are made only in a tmpfs of our own.
"""

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Callable, Sequence

from jail.errors import SetupError
from jail.linux import mounts, namespaces
from jail.linux.descriptors import close_all, closing, write_all
from jail.linux.mounts import NODEV, NOEXEC, NOSUID, RDONLY
from jail.protocol.spec import (
    Allow,
    Step,
    StepKind,
    Supplied,
    Syscalls,
    made_in_home,
    made_in_image,
)

# The steps whose mounts come from the jail's own tmpfs, with the mode of each.
_TMPFS_MODES = {
    StepKind.PRIVATE: stat.S_IFDIR | 0o700,
    StepKind.EMPTY_DIRECTORY: stat.S_IFDIR | 0o755,
    StepKind.BLANK: stat.S_IFREG | 0o444,
    StepKind.BLOCK: stat.S_IFREG,
}
_UNLESS_ALLOWED = {Allow.WRITE: RDONLY, Allow.EXECUTE: NOEXEC, Allow.DEVICES: NODEV}
_STANDARD_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "pts")
_PINS = "/dev/.pins"  # Only root can enter it, and finds an empty directory.
_ATTEMPTS = 100


class Moved(Exception):
    """A path changed between planning and mounting."""


def open_planned(path: str) -> int:
    try:
        return mounts.open_path(path)
    except OSError as error:
        if error.errno in mounts.NOTHING_THERE:
            raise Moved(path) from None
        raise


@functools.cache
def attributes_of(flags: Allow) -> int:
    attributes = NOSUID
    for flag, attribute in _UNLESS_ALLOWED.items():
        if flag not in flags:
            attributes |= attribute
    return attributes


def detached_copy(fd: int, flags: Allow, path: str) -> int:
    try:
        tree = mounts.open_tree(fd)
    except FileNotFoundError:
        raise Moved(path) from None
    os.close(fd)
    mounts.mount_setattr(tree, attributes_of(flags))
    return tree


def overlay(doing: str, upper: str, work: str, lowers: Sequence[str]) -> int:
    """A detached overlay. The kernel takes 255 bytes for the paths of all `lowers` together."""
    layers = {"lowerdir": ":".join(lowers), "upperdir": upper, "workdir": work}
    try:
        # Without `volatile`, closing the jail would sync the whole filesystem.
        merged = mounts.fsmount("overlay", userxattr=None, volatile=None, **layers)
        # Where it cannot mark directories, overlayfs carries on, and brings deleted files back.
        os.setxattr(work, "user.jail", b"")
    except OSError as error:
        raise _no_overlay(doing, error) from None
    return merged


def overlay_to_read(doing: str, lowers: Sequence[str]) -> int:
    try:
        return mounts.fsmount("overlay", userxattr=None, lowerdir=":".join(lowers))
    except OSError as error:
        raise _no_overlay(doing, error) from None


def _no_overlay(doing: str, error: OSError) -> SetupError:
    return SetupError(
        f"cannot {doing}: overlayfs refused ({error.strerror}). It needs the kernel's overlay "
        "module, a workspace with no mount below it, and a state directory on a local "
        "filesystem that has user xattrs and is not itself an overlay (see XDG_STATE_HOME)"
    )


def overlay_here(doing: str, step: Step) -> int:
    """The step's layers, under the `upper` and `work` of the current directory."""
    lowers = list(map(open_planned, step.layers))
    merged = overlay(doing, "upper", "work", [f"/proc/self/fd/{fd}" for fd in lowers])
    close_all(lowers)
    return merged


def gather(steps: Sequence[Step], tmp_size: int | None, has_root: bool) -> dict[int, int]:
    """Detached mounts by step number. Call in a throwaway copy of the host's mount namespace."""
    trees = {
        number: detached_copy(open_planned(step.source), step.flags, step.source)
        for number, step in enumerate(steps)
        if step.kind == StepKind.BIND
    }
    # One tmpfs behind /tmp, /dev/shm and home, so that one size bounds them together.
    inodes = max(4096, (tmp_size or 0) // 2048) + len(steps)
    caps = {"size": str(tmp_size), "nr_inodes": str(inodes)} if tmp_size else {}
    tmpfs = mounts.fsmount("tmpfs", **caps)
    with closing(mounts.open_path("/proc")) as anywhere:
        mounts.move_mount(tmpfs, anywhere)  # Older kernels cannot copy from a detached mount.
    for number, step in enumerate(steps):
        if (mode := _TMPFS_MODES.get(step.kind)) is not None:
            if stat.S_ISDIR(mode):
                os.mkdir(str(number), stat.S_IMODE(mode), dir_fd=tmpfs)
                if has_root and step.kind == StepKind.PRIVATE:  # /dev/shm is for every user.
                    os.chmod(str(number), 0o1777, dir_fd=tmpfs)
            elif step.kind == StepKind.BLANK:
                _write_stand_in(str(number), step, tmpfs)
            elif has_root:  # It overrides mode 0, but nobody opens a device under `nodev`.
                os.mknod(str(number), stat.S_IFCHR, os.makedev(0, 0), dir_fd=tmpfs)
            else:
                os.mknod(str(number), mode, dir_fd=tmpfs)
            # `attach` makes an empty directory read-only, after the mount points inside it.
            flags = Allow.WRITE if step.kind == StepKind.EMPTY_DIRECTORY else step.flags
            trees[number] = detached_copy(mounts.open_path(str(number), tmpfs), flags, step.target)
        elif step.kind == StepKind.OWN_DIRECTORY:
            trees[number] = mounts.fsmount("tmpfs", mode="755")
    os.close(tmpfs)
    return trees


def _write_stand_in(name: str, step: Step, directory: int) -> None:
    """Its times are in the past, so that the first read and the first write each move one."""
    mode = 0o444 | 0o200 * (Allow.WRITE in step.flags) | 0o111 * (Allow.EXECUTE in step.flags)
    _write(name, step.source, mode, directory)
    os.utime(name, ns=(0, os.stat(name, dir_fd=directory).st_mtime_ns - 10**9), dir_fd=directory)


def _restrict(path: str, attributes: int, *, recursive: bool = True) -> None:
    with closing(mounts.open_path(path)) as fd:
        mounts.mount_setattr(fd, attributes, recursive=recursive)


def restrict_base(policy: Syscalls) -> None:
    """Tighten what bubblewrap mounted. Root owns the device nodes and much of /proc."""
    _restrict("/", NOSUID | (0 if policy.any_program else NOEXEC))
    for path in ("/proc", *(f"/dev/{name}" for name in _STANDARD_DEVICES)):
        # The terminals are the jail's own, and sshd and su give each to its user.
        _restrict(path, NOEXEC if policy.root and path == "/dev/pts" else RDONLY | NOEXEC)


def attach(steps: Sequence[Step], trees: dict[int, int], supplied: Supplied) -> None:
    """Call in the jail's mount namespace."""
    os.mkdir(_PINS, 0)
    os.mkdir(f"{_PINS}/stack")
    made = set(made_in_home(steps))  # The owner has made these, with the care that it takes.
    if any(step.kind == StepKind.IMAGE for step in steps):
        made.update(made_in_image(steps))
    inherited = tuple(f"{step.target}/" for step in steps if step.kind == StepKind.SCRATCH)
    for number, step in enumerate(steps):
        if number in made:
            continue
        if number in trees:
            mount(step.target, trees[number])
        elif step.kind == StepKind.PIN and stat.S_ISDIR(_mode(step.target)):
            pin_unseen(step.target)
        elif step.kind in (StepKind.PROTECT, StepKind.PIN):
            mount_on_itself(step.target, read_only=step.kind == StepKind.PROTECT)
        elif step.kind not in (StepKind.OVERLAY, StepKind.IMAGE):  # Those are in place.
            # Parents come first, so no link is followed on the way to this one.
            if step.target.startswith(inherited) and os.path.islink(step.target):
                raise SetupError(
                    f"cannot mount below {step.target}: the parent jail made it a link"
                )
            with contextlib.suppress(FileExistsError):  # Bubblewrap made it, as with /dev/shm.
                make(step, supplied)
    for number, tree in trees.items():
        if steps[number].kind in (StepKind.EMPTY_DIRECTORY, StepKind.OWN_DIRECTORY):
            mounts.mount_setattr(tree, RDONLY | NOEXEC, recursive=False)
        os.close(tree)


def _mode(path: str) -> int:
    with closing(open_planned(path)) as fd:
        return os.fstat(fd).st_mode


def _on_the_latest(path: str, work: Callable[[int], None]) -> None:
    """Call `work` on the file at `path`, and again if the host replaces that before it is done."""
    for _ in range(_ATTEMPTS):
        target = open_planned(path)
        try:
            return work(target)
        except OSError as error:
            if error.errno in (errno.ENOTDIR, errno.EINVAL):  # It is of another kind now.
                break
            if error.errno != errno.ENOENT:
                raise
        finally:
            os.close(target)
    raise Moved(path)


def mount(path: str, tree: int) -> None:
    _on_the_latest(path, lambda target: mounts.move_mount(tree, target))


def mount_on_itself(path: str, *, read_only: bool) -> None:
    def work(target: int) -> None:
        with closing(mounts.open_tree(target)) as tree:
            if read_only:
                mounts.mount_setattr(tree, RDONLY)
            mounts.move_mount(tree, target)

    _on_the_latest(path, work)


def pin_unseen(directory: str) -> None:
    """Keep a directory from being renamed or removed.

    With a mount on it, no file could be moved in or out, and processes that are already inside
    would miss each cover that is made there later. But the kernel refuses to rename a directory
    that has a mount on it anywhere in the namespace, so that mount is made on a copy that nobody
    can reach.
    """

    def work(target: int) -> None:
        copy, lid = mounts.open_tree(target), mounts.fsmount("tmpfs")
        mounts.mount_setattr(lid, RDONLY)
        stack = mounts.open_path(f"{_PINS}/stack")
        try:
            mounts.move_mount(lid, copy)
        except OSError as error:  # Before Linux 6.15, nothing mounts on a detached tree.
            if error.errno != errno.EINVAL:
                raise
            mounts.move_mount(copy, stack)
            mounts.move_mount(lid, copy)
        else:
            mounts.move_mount(copy, stack)

    _on_the_latest(directory, work)


def make(step: Step, supplied: Supplied) -> None:
    if step.kind == StepKind.DIRECTORY:
        os.mkdir(step.target, 0o755)
    elif step.kind == StepKind.LINK:
        os.symlink(step.source, step.target)
    elif step.kind == StepKind.TRUST_BUNDLE:
        _write(step.target, step.source + supplied.authority)
    elif step.kind == StepKind.JAVA_STORE:
        _write(step.target, supplied.java_store)
    else:
        _write(step.target, step.source, 0o755 if Allow.EXECUTE in step.flags else 0o644)


def _write(path: str, content: str | bytes, mode: int = 0o644, dir_fd: int | None = None) -> None:
    with closing(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=dir_fd)) as fd:
        write_all(fd, os.fsencode(content))


def seal(*, writable_root: bool) -> None:
    for path in ("/dev",) if writable_root else ("/", "/dev"):
        _restrict(path, RDONLY | NOEXEC, recursive=False)


def enter_copy_of_host(init: int) -> None:
    """Take full rights over the jail's mounts, in a throwaway copy of the host's."""
    namespaces.join_owning_userns(init)
    namespaces.unshare(namespaces.NEWNS)


def bar_loaders(headers: Sequence[bytes]) -> bool:
    """Make running a dynamic loader as a program fail, where the kernel can (Linux 6.7).

    The kernel consults binfmt_misc for the file that is executed, and not for its interpreter.
    The rules last as long as the mount, whose descriptor stays open for the launcher's life.
    """
    try:
        registry = mounts.fsmount("binfmt_misc")
        for number, header in enumerate(headers):
            magic = "".join(f"\\x{byte:02x}" for byte in header)
            with closing(os.open("register", os.O_WRONLY, dir_fd=registry)) as fd:
                os.write(fd, f":loader{number}:M::{magic}::/dev/null:".encode())
    except OSError:
        return False
    return True
