"""The files that an `apply` has taken out of a stage which still has other changes.

`jail undo` puts them back. Otherwise the next `apply` would bring a commit without its files.
"""

import contextlib
import itertools
import os
from collections.abc import Collection, Iterable, Sequence

from jail.errors import StageError
from jail.features.git.storage.setup import name_for
from jail.features.stage.storage import resuming, store
from jail.features.stage.storage.store import Stored
from jail.linux.tree import Tree


def _directory(stage: Stored) -> str:
    return f"{stage.directory}/applied"


def set_aside(stage: Stored, staged: Tree, checkpoint: str, paths: Iterable[str]) -> None:
    """`checkpoint` is the id of the one that this `apply` has made."""
    for path in resuming.droppable(staged, paths):
        with contextlib.suppress(OSError), staged.parent(path) as (directory, name):
            os.makedirs(aside := _directory(stage), 0o700, exist_ok=True)
            os.rename(name, f"{aside}/{name_for(checkpoint, path)}", src_dir_fd=directory)


def put_back(state_dir: str, checkpoints: Sequence[str], paths: Collection[str]) -> None:
    """For the applies that made these, the latest first. A jail that is open just sees the undo."""
    for stage in store.stored(state_dir):
        with contextlib.suppress(StageError, FileNotFoundError):
            names = set(os.listdir(_directory(stage)))
            with stage.locked():
                for checkpoint, path in itertools.product(checkpoints, paths):
                    if (name := name_for(checkpoint, path)) in names:
                        _put_back(stage, f"{_directory(stage)}/{name}", path)


def _put_back(stage: Stored, aside: str, path: str) -> None:
    """Not if a later jail has written that path, or removed its directory."""
    staged = Tree(os.path.realpath(stage.upper))
    with contextlib.suppress(OSError), staged.parent(path) as (directory, name):
        if not staged.stat(path):
            os.rename(aside, name, dst_dir_fd=directory)
