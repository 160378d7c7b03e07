"""Having a stage follow `jail undo`, once part of it has been applied.

Otherwise the next `apply` would bring a commit without its files. The stage's `aside/` has a
directory for each checkpoint, with the files that left the stage at that apply or undo.
"""

import contextlib
import hashlib
import os
from collections.abc import Collection, Iterable, Iterator, Sequence

from jail.features.stage.storage import resuming, store, transaction
from jail.features.stage.storage.changes import Change, Comparison
from jail.features.stage.storage.store import Stored
from jail.linux.tree import Tree

_UNCONTESTED = "uncontested.json"  # The paths at which the host had no edit of its own.


def _file(stage: Stored, checkpoint: str, path: str) -> str:
    return f"{stage.directory}/aside/{checkpoint}/{hashlib.sha256(os.fsencode(path)).hexdigest()}"


def set_aside(
    stage: Stored, checkpoint: str, paths: Collection[str], was: Iterable[Change]
) -> None:
    """The host now has these as the stage has. `was` are the changes as of `checkpoint`."""
    staged = Tree(os.path.realpath(stage.upper))
    uncontested = [c.path for c in was if c.path in paths and not (c.conflict or c.merged)]
    with contextlib.suppress(OSError):  # On a full disk they stay, and are no changes.
        os.makedirs(f"{stage.directory}/aside/{checkpoint}", 0o700, exist_ok=True)
        stage.write(f"aside/{checkpoint}/{_UNCONTESTED}", uncontested)
    for path in resuming.droppable(staged, paths):
        with contextlib.suppress(OSError), staged.parent(path) as (directory, name):
            os.rename(name, _file(stage, checkpoint, path), src_dir_fd=directory)


class Follower:
    """A stage that had a part in what is being undone. `checkpoints` has the oldest first."""

    def __init__(self, stage: Stored, checkpoints: Sequence[str]) -> None:
        self._stage, self._checkpoints = stage, checkpoints
        self._trees = Comparison(stage, locked=True)
        self._before = self._trees.changes()

    def follow(self, checkpoint: str, paths: set[str]) -> None:
        """The undo that made `checkpoint` has put these back."""
        for earlier in reversed(self._checkpoints):
            for path in paths:
                self._put_back(_file(self._stage, earlier, path), path)
        uncontested = self._stage.read(f"aside/{self._checkpoints[0]}/{_UNCONTESTED}") or ()
        self._trees.baseline.accept(paths.intersection(uncontested))
        unchanged = paths.difference(change.path for change in self._trees.changes())
        set_aside(self._stage, checkpoint, unchanged, self._before)

    def _put_back(self, file: str, path: str) -> None:
        """Not if a later jail has written that path, or removed its directory."""
        staged = self._trees.staged
        with contextlib.suppress(OSError), staged.parent(path) as (directory, name):
            if not staged.stat(path):
                os.rename(file, name, dst_dir_fd=directory)


@contextlib.contextmanager
def followers(state_dir: str, checkpoints: Sequence[str]) -> Iterator[list[Follower]]:
    """Raises StageError if a jail has one of them open."""
    with contextlib.ExitStack() as locks:
        found = []
        for stage in store.stored(state_dir):
            if any(os.path.isdir(f"{stage.directory}/aside/{each}") for each in checkpoints):
                locks.enter_context(stage.locked())
                transaction.settle(stage)
                found.append(Follower(stage, checkpoints))
        yield found
