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
SET_ID = stat.S_ISUID | stat.S_ISGID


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
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.ENOTSUP):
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


def stored_mode(mode: int, is_directory: bool) -> int:
    """No set-id bit, and the owner can always read a layer and delete it."""
    return stat.S_IMODE(mode) & ~SET_ID | (stat.S_IRWXU if is_directory else stat.S_IRUSR)


def finish(top: str) -> int:
    """Give everything its `stored_mode`. Returns the bytes on disk."""
    blocks: dict[int, int] = {}
    for entry in walk(top):
        mode = entry.status.st_mode
        blocks[entry.status.st_ino] = entry.status.st_blocks
        if stat.S_ISDIR(mode) or stat.S_ISREG(mode):
            wanted = stored_mode(mode, stat.S_ISDIR(mode))
            if wanted != stat.S_IMODE(mode):
                os.chmod(entry.name, wanted, dir_fd=entry.directory)
    return 512 * sum(blocks.values())
