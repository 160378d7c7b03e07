"""What each stage costs, and whether it is still wanted."""

import contextlib
import os
import stat
from typing import NamedTuple

from jail.errors import StageError
from jail.features.stage.storage.changes import MAX_DEPTH
from jail.features.stage.storage.store import Stored
from jail.features.stage.storage.tree import Tree


class Usage(NamedTuple):
    size: int  # Bytes on disk.
    is_whole: bool  # False if a directory could not be read, so that `size` is a lower bound.
    last_used: float  # When a jail last opened or closed it, or it was last applied.
    in_use: bool


def of(stage: Stored) -> Usage:
    try:
        stage.lock().release()
        in_use = False
    except StageError:
        in_use = os.path.isdir(stage.directory)
    size, is_whole = _size(Tree(os.path.realpath(stage.upper)))
    last_used = stage.facts["began_ns"] / 1e9
    with contextlib.suppress(FileNotFoundError):
        last_used = max(last_used, os.stat(f"{stage.directory}/stage.json").st_mtime)
    return Usage(size, is_whole, last_used, in_use)


def _size(staged: Tree) -> tuple[int, bool]:
    """A file with many names counts once, and a hole not at all."""
    blocks: dict[int, int] = {}
    waiting, is_whole = [""], True
    while waiting:
        path = waiting.pop()
        if path.count("/") > MAX_DEPTH:
            is_whole = False
            continue
        try:
            with staged.directory(path) as fd, os.scandir(fd) as entries:
                for entry in entries:
                    found = entry.stat(follow_symlinks=False)
                    blocks[found.st_ino] = found.st_blocks
                    if stat.S_ISDIR(found.st_mode):
                        waiting.append(os.path.join(path, entry.name))
        except OSError:
            is_whole = False
    return 512 * sum(blocks.values()), is_whole
