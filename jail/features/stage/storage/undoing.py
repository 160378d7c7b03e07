"""Having a stage follow `jail undo`, once part of it has been applied.

Otherwise the next `apply` would bring a commit without its files. The stage's `aside/` has a
directory for each checkpoint, with the files that left the stage at that apply or undo.
"""

import contextlib
import hashlib
import os
from collections.abc import Collection, Iterable, Iterator

from jail.errors import StageError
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
    """A stage that had a part in what is being undone."""

    def __init__(self, stage: Stored) -> None:
        transaction.settle(stage)
        self._stage, self._trees = stage, Comparison(stage, locked=True)
        self._before = self._trees.changes()

    def follow(self, checkpoint: str, paths: set[str], restored: dict[str, set[str]]) -> None:
        """The undo that made `checkpoint` has put `paths` back.

        `restored` has each checkpoint that it undid, the oldest first, with the paths that are as
        that one saved them.
        """
        with contextlib.suppress(StageError, OSError):  # `apply` reports a stage that is damaged.
            returned = {path for each in reversed(restored) for path in self._put_back(each, paths)}
            self._trees.baseline.contest(returned)
            for each in restored:
                uncontested = self._stage.read(f"aside/{each}/{_UNCONTESTED}") or ()
                self._trees.baseline.accept(restored[each].intersection(uncontested))
            unchanged = paths.difference(change.path for change in self._trees.changes())
            set_aside(self._stage, checkpoint, unchanged, self._before)

    def _put_back(self, checkpoint: str, paths: Iterable[str]) -> Iterator[str]:
        """Not where a later jail has written, or has removed the directory."""
        staged = self._trees.staged
        for path in resuming.droppable(staged, paths):
            with contextlib.suppress(OSError), staged.parent(path) as (directory, name):
                if not staged.stat(path):
                    os.rename(_file(self._stage, checkpoint, path), name, dst_dir_fd=directory)
                    yield path


@contextlib.contextmanager
def followers(state_dir: str, checkpoints: Collection[str]) -> Iterator[list[Follower]]:
    """Raises StageError if a jail has one of them open."""
    with contextlib.ExitStack() as locks:
        found = []
        for stage in store.stored(state_dir):
            if any(os.path.isdir(f"{stage.directory}/aside/{each}") for each in checkpoints):
                locks.enter_context(stage.locked())
                with contextlib.suppress(StageError, OSError):  # A damaged one stops no undo.
                    found.append(Follower(stage))
        yield found
