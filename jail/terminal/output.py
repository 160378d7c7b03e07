"""Writing a file for the user, at a name that a jail may have prepared."""

import os
import re
import stat

from jail.errors import JailError
from jail.linux import mounts
from jail.linux.descriptors import closing
from jail.plan import user_paths
from jail.plan.host import Resolved

_DESCRIPTOR_LINK = re.compile(r"/proc/\d+/fd/\d+")


def check(given: str, workspace: str | None = None) -> tuple[Resolved, bool]:
    """Where `given` leads, and whether a jail could have written there. Raises if it is unsafe."""
    found, draft = user_paths.resolve(given, "write", workspace)
    tainted = draft.is_tainted(found.path) and not _is_open_descriptor(found)
    if tainted and found.mode and not found.is_file:
        raise _not_regular(given)
    return found, tainted


def write(given: str, text: str, mode: int = 0o666, workspace: str | None = None) -> None:
    """Every file that jail writes for the user goes through here. `mode` is for a new one."""
    found, tainted = check(given, workspace)
    try:
        if _is_open_descriptor(found):
            fd = os.open(given, os.O_WRONLY | os.O_APPEND | os.O_NOCTTY)
        else:
            fd = _open(found.path, mode, tainted)
        with open(fd, "w", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        error.filename = given
        raise


def _not_regular(path: str) -> JailError:
    return JailError(f"{path} is not a regular file, and jailed code could have made it; remove it")


def _is_open_descriptor(found: Resolved) -> bool:
    """As /dev/stdout is. The caller opened it, and only the kernel can follow such a link."""
    if not found.links:
        return False
    link, text = found.links[-1]
    ends_there = found.path == os.path.join(os.path.dirname(link), text)
    return ends_there and _DESCRIPTOR_LINK.fullmatch(link) is not None


def _open(path: str, mode: int, tainted: bool) -> int:
    """A jail that still runs may swap any part of `path` after the check, so follow no link."""
    parent, name = os.path.split(path)
    directory = mounts.open_path(parent)
    flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NOCTTY
    if tainted:
        flags |= os.O_NONBLOCK  # Or a FIFO would wait for its reader.
    with closing(directory), open(os.open(name, flags, mode, dir_fd=directory), "wb") as file:
        opened = os.fstat(file.fileno())
        if not stat.S_ISREG(opened.st_mode):
            if tainted:
                raise _not_regular(path)
        elif opened.st_nlink > 1:  # The file's other names keep their content.
            os.unlink(name, dir_fd=directory)
            return os.open(name, flags | os.O_EXCL, mode, dir_fd=directory)
        else:
            file.truncate()
        return os.dup(file.fileno())
