"""Walking a layer, whose tree is hostile but which nothing writes to any more."""

import errno
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from jail.errors import JailError
from jail.linux.descriptors import closing

MAX_DEPTH = 128
OPAQUE = "user.overlay.opaque"
TAR_WHITEOUT, TAR_OPAQUE = ".wh.", ".wh..wh..opq"  # As an OCI layer spells them.
ACLS = frozenset({"system.posix_acl_access", "system.posix_acl_default"})
# The attribute that carries each through a build: see building/steps.py.
ACL_COPIES = {name: name.replace("system.posix_acl_", "user.jail.acl.") for name in ACLS}


class LayerFile(NamedTuple):
    path: str  # From the top, which is itself ".".
    directory: int  # With `name`, how to reach it until the walk goes on.
    name: str
    status: os.stat_result


def entered(name: str, parent: int | None) -> closing:
    """A descriptor for a directory, which must not be a link."""
    return closing(os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent))


def is_opaque(directory: int | str) -> bool:
    """Whether it hides what the layers beneath have at its path."""
    try:
        return os.getxattr(directory, OPAQUE) == b"y"
    except OSError as error:  # Only a planner, which has no rights, can be refused.
        if error.errno not in (errno.ENODATA, errno.ENOTSUP, errno.EACCES):
            raise
        return False


def walk(top: str) -> Iterator[LayerFile]:
    """Everything in order of name, each directory before it is entered. It follows no link."""
    parent, name = os.path.split(top)
    with closing(os.open(parent, os.O_PATH | os.O_DIRECTORY)) as fd:
        yield from _walk(fd, name, ".")


def _walk(directory: int, name: str, path: str) -> Iterator[LayerFile]:
    if path.count("/") > MAX_DEPTH:
        raise JailError(f"{path:.60}... is more than {MAX_DEPTH} deep, the limit for an image")
    status = os.lstat(name, dir_fd=directory)
    yield LayerFile(path, directory, name, status)
    if stat.S_ISDIR(status.st_mode):
        with entered(name, directory) as fd:
            for child in sorted(os.listdir(fd)):
                yield from _walk(fd, child, f"{path}/{child}")


def is_kept(attribute: str) -> bool:
    """Whether a layer keeps it. Overlayfs's own attributes are another mount's, or forged."""
    is_users = attribute.startswith("user.") and not attribute.startswith("user.overlay.")
    return is_users or attribute in ACLS or attribute == "security.capability"


def inherit_no_acl(directory: str) -> None:
    """A default ACL of the user's home would otherwise pass to every file of an image."""
    for name in ACLS.intersection(os.listxattr(directory)):
        os.removexattr(directory, name)


def copy_attributes(source: int, target: int, *, with_owners: bool = True) -> None:
    """In this order, since a change of owner clears set-id bits and capabilities."""
    found = os.fstat(source)
    if with_owners:
        os.fchown(target, found.st_uid, found.st_gid)
    for name in filter(is_kept, os.listxattr(source)):
        if with_owners or name.startswith("user."):
            os.setxattr(target, name, os.getxattr(source, name))
    os.fchmod(target, stat.S_IMODE(found.st_mode))
    os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))
