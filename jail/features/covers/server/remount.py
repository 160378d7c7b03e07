"""Putting covers back in a running jail.

Editors save by renaming a new file over the old one. The kernel then drops the mounts on
that name in every other namespace, which leaves `.env` readable.
"""

import contextlib
import os
import stat
from collections.abc import Sequence
from typing import NamedTuple

from jail.features.covers.messages import Cover
from jail.launcher.setup import tree
from jail.linux import mounts, namespaces
from jail.linux.descriptors import closing
from jail.plan.rules import ancestors
from jail.protocol.spec import Allow, CoverKind, Step, StepKind

_ROOM = 1 << 20  # For what the jail writes to a cover.


class _Spares(NamedTuple):
    """Detached mounts that can hide a path, whichever kind of file is there by then."""

    for_a_directory: int
    for_a_file: int


def opened(root: int, path: str) -> closing:
    """`path` as the jail sees it, below its root directory `root`. No link is followed."""
    return closing(mounts.open_path(path.lstrip("/"), root))


def exposed(root: int, cover: Cover) -> os.stat_result | None:
    """The file at the cover's target, if there is one and it lacks the cover."""
    if cover.is_overlaid and not os.path.lexists(
        cover.source
    ):  # The command made it, in its stage.
        return None
    directory, name = os.path.split(cover.target)
    try:
        with opened(root, f"{directory}/.") as parent, opened(parent, name) as fd:
            found = os.fstat(fd)
            if cover.copy_above and _is_in_copy(root, cover):
                return None
            if cover.kind == CoverKind.BLANK and stat.S_ISDIR(found.st_mode):
                return None  # A virtual environment.
            if not mounts.is_mount_point(name, parent):
                return found
            # A mount moves with its file, so the host may have renamed another kind to this name.
            if cover.kind.hides:
                return found if found.st_dev == os.fstat(parent).st_dev else None
            is_writable = not os.statvfs(fd).f_flag & os.ST_RDONLY
            return found if is_writable and cover.kind != CoverKind.PIN else None
    except OSError as error:
        if error.errno in mounts.NOTHING_THERE:
            return None
        raise


def _is_in_copy(root: int, cover: Cover) -> bool:
    for directory, name in map(os.path.split, ancestors(cover.target)):
        with opened(root, f"{directory}/.") as parent, opened(parent, name) as fd:
            found = os.fstat(fd)
            if (found.st_dev, found.st_ino) == cover.copy_above:
                return mounts.is_mount_point(name, parent)
    return False


def remount(covers: Sequence[Cover], outdated: set[str], init: int, pidfd: int) -> list[str]:
    """Call in a process of its own. Returns the targets that it covered.

    An outdated cover stays, so that the file is never exposed, and gets a second one on top.
    If it has one already, the new one takes its place.
    A file that is replaced again meanwhile is passed over: its event brings another call.
    """
    with open(f"/proc/{init}/uid_map", "rb") as mapping:
        has_root = mapping.read().split()[:1] == [b"0"]
    stacked = mounts.stacked_on_tmpfs(init) if outdated else {}
    proc = mounts.open_path("/proc")
    tree.enter_copy_of_host(init)
    spares = {cover: _prepare(cover, has_root) for cover in covers}
    seconds = {c: _prepare(c, has_root) for c in covers if c.target in outdated}
    namespaces.setns(pidfd, namespaces.NEWNS)  # Fails if `init` has died, and so might be another.
    root, done = mounts.open_path("/"), []
    # Deepest first: a process that is already inside a directory does not see a mount on it.
    for cover in sorted(covers, key=lambda cover: cover.target, reverse=True):
        with contextlib.suppress(tree.Moved):
            if found := exposed(root, cover):
                _mount(cover, found, spares[cover])
                done.append(cover.target)
            if (second := seconds.get(cover)) and _is_covered_file(root, cover):
                with contextlib.suppress(OSError):  # The host has just replaced the file.
                    if not found and _has_two_covers(root, cover, proc, stacked):
                        mounts.detach(cover.target)
                tree.mount(cover.target, second.for_a_file)
    return done


def _has_two_covers(root: int, cover: Cover, proc: int, stacked: dict[int, int]) -> bool:
    """Only the kernel knows, since a mount moves with its file."""
    directory, name = os.path.split(cover.target)
    with opened(root, f"{directory}/.") as parent, opened(parent, name) as top:
        return stacked.get(mounts.mount_id(top, proc)) not in (None, os.fstat(parent).st_dev)


def _is_covered_file(root: int, cover: Cover) -> bool:
    directory, name = os.path.split(cover.target)
    with contextlib.suppress(OSError), opened(root, f"{directory}/.") as parent:
        is_file = not stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode)
        return is_file and mounts.is_mount_point(name, parent)
    return False


def _prepare(cover: Cover, has_root: bool) -> _Spares | None:
    if not cover.kind.hides:
        return None
    for_a_file = StepKind.BLANK if cover.kind == CoverKind.BLANK else StepKind.BLOCK
    steps = [
        Step(StepKind.EMPTY_DIRECTORY, cover.target),
        Step(
            for_a_file, cover.target, cover.content, Allow.WRITE if cover.content else Allow.NOTHING
        ),
    ]
    trees = tree.gather(steps, len(os.fsencode(cover.content)) + _ROOM, has_root)
    mounts.mount_setattr(trees[0], mounts.RDONLY)
    return _Spares(trees[0], trees[1])


def _mount(cover: Cover, found: os.stat_result, spares: _Spares | None) -> None:
    is_directory = stat.S_ISDIR(found.st_mode)
    if spares:
        tree.mount(cover.target, spares.for_a_directory if is_directory else spares.for_a_file)
    elif cover.kind == CoverKind.PIN and is_directory:
        tree.pin_unseen(cover.target)
    else:
        tree.mount_on_itself(cover.target, read_only=cover.kind != CoverKind.PIN)
