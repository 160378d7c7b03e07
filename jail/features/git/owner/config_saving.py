"""Saving a protected git config for a command, if the edit is harmless.

Git has written `config.lock`, which keeps the host's git out, and waits in its rename. The owner
reads that file once, judges what it read, and writes that in place, so the cover stays.
"""

import contextlib
import errno
import os
import shlex
import stat
from collections.abc import Callable, Iterator

from jail.errors import JailError
from jail.features.git import storage as git_state
from jail.features.git.owner import editing, edits
from jail.features.git.plan.planning import PlannedGit
from jail.linux import mounts
from jail.owner.part import Log
from jail.plan.plan import Plan

_CAREFULLY = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


def save(
    plan: Plan,
    log: Log,
    warn: Callable[[str], None],
    own_remotes: dict[str, set[edits.Setting]],
    root: int,
    path: str,
) -> int | None:
    """The rename's errno. None if `path`, below the jail's `root`, is no config of ours."""
    parent, name = os.path.split(path)
    with contextlib.ExitStack() as stack:
        try:
            inside = stack.enter_context(_held(mounts.open_directory_in(root, os.fsencode(parent))))
        except OSError:
            return None
        config, outside = _find(plan, inside, name)
        if outside is None:
            return None
        stack.enter_context(_held(outside))
        try:
            lock = stack.enter_context(_held(os.open(f"{name}.lock", _CAREFULLY, dir_fd=inside)))
            file = stack.enter_context(_held(os.open(name, os.O_RDWR | _CAREFULLY, dir_fd=outside)))
            old, new = _content(file), _content(lock)
            edit = editing.judge(config, old, new, own_remotes.get(config, ()))
            if edit.keys:  # No record, no edit.
                log.write("change", "medium", "changed", config, rule=", ".join(edit.keys))
            for key, url in edit.new_remotes:
                git_state.remember_remote(plan.host, config, key, url)
                own_remotes.setdefault(config, set()).add((key, url))
                warn(f"the command set {key} to {url}; look at it before you push or fetch there")
            if new != old:
                _overwrite(file, old, new)
            os.unlink(f"{name}.lock", dir_fd=inside)
        except edits.Refused as refusal:
            hint = f"make that change outside the jail, or add --write {shlex.quote(config)}"
            warn(f"{config} was not changed: {refusal}; {hint}")
            with contextlib.suppress(JailError):
                log.write("change", "medium", "refused", config, rule=str(refusal), hint=hint)
            return errno.EPERM
        except JailError as error:
            warn(f"{config} was not changed: {error}")
            return errno.EIO
        except OSError as error:
            return error.errno or errno.EIO
    return 0


@contextlib.contextmanager
def _held(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def _find(plan: Plan, inside: int, name: str) -> tuple[str, int | None]:
    """The config in the jail's directory `inside`, and that directory as the host has it."""
    if os.statvfs(inside).f_flag & os.ST_RDONLY:
        return "", None
    for config in plan.facts[PlannedGit].configs:
        if os.path.basename(config) == name:
            with contextlib.suppress(OSError):
                outside = mounts.open_path(os.path.dirname(config))
                if os.path.sameopenfile(inside, outside):
                    return config, outside
                os.close(outside)
    return "", None


def _content(fd: int) -> bytes:
    found = os.fstat(fd)
    if not stat.S_ISREG(found.st_mode) or found.st_nlink != 1:
        raise edits.Refused("it or its lock is not a plain file with one name")
    return os.pread(fd, editing.MOST_BYTES + 1, 0)


def _overwrite(fd: int, old: bytes, new: bytes) -> None:
    """Blank lines cover the old end until it is cut off. A full disk leaves the old content."""
    padded = new.ljust(len(old), b"\n")
    try:
        if os.pwrite(fd, padded, 0) < len(padded):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    except OSError:
        os.ftruncate(fd, len(old))
        os.pwrite(fd, old, 0)
        raise
    os.ftruncate(fd, len(new))
