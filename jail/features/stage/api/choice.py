"""Which changes `apply` brings in. Leaving one out holds back all that depend on it."""

import collections
import functools
import os
from collections.abc import Iterable, Iterator, Sequence

from jail.errors import StageError
from jail.features.stage.api import reasons
from jail.features.stage.api.moves import Moves
from jail.features.stage.api.repositories import Repositories
from jail.features.stage.storage.changes import Change, Comparison
from jail.plan.rules import ancestors
from jail.policy import executed


def by_path(changes: list[Change], paths: Iterable[str]) -> dict[str, list[Change]]:
    """Each of `paths`, with the changes at or below it."""
    found: dict[str, list[Change]] = {path: [] for path in paths}
    for change in changes if found else ():
        for path in (change.path, *ancestors(change.path)):
            if path in found:
                found[path].append(change)
    return found


def select(changes: list[Change], paths: Sequence[str]) -> list[Change]:
    """The changes at or below `paths`, with those that make way for them."""
    if not paths or "." in paths:
        return changes
    chosen = set[Change]()
    for path, below in by_path(changes, paths).items():
        if not below:
            raise StageError(f"the stage has no change at {path}")
        chosen.update(below)
    new_directories = {c.path for c in changes if (c.action, c.kind) == ("added", "directory")}
    needed = {above for path in paths for above in ancestors(path)} & new_directories
    return [change for change in changes if change in chosen or change.path in needed]


def _objection(change: Change, paths: set[str]) -> str | None:
    if change.conflict:
        return reasons.CONFLICT
    if change.kind == "special" and change.action != "deleted":
        return reasons.SPECIAL
    hook_directories = filter(executed.is_hook_directory, ancestors(change.path))
    if change.executed and paths.isdisjoint((change.path, *hook_directories)):
        return reasons.EXECUTED
    return None


class Choice:
    """`confirmed` are the changes that the user agreed to, if they were asked."""

    def __init__(
        self, trees: Comparison, paths: Sequence[str], confirmed: set[Change] | None = None
    ) -> None:
        self._trees, self._paths, self._all = trees, set(paths), trees.changes()
        self._left: dict[Change, str] = {}
        self._deletions = {c.path: c for c in self._all if c.action == "deleted"}
        self._additions = {c.path: c for c in self._all if c.action == "added"}
        self._inside: dict[str, list[Change]] = collections.defaultdict(list)
        for change in self._additions.values():
            self._inside[os.path.dirname(change.path)].append(change)
        self.repositories = Repositories(trees, self._all, trees.baseline.pruned_since)
        selected = set(select(self._all, paths))
        refused: list[tuple[Change, str]] = []
        for change in self._all:
            if change not in selected:
                refused.append((change, reasons.UNSELECTED))
            elif why := _objection(change, self._paths):
                refused.append((change, why))
            elif confirmed is not None and change not in confirmed:
                refused.append((change, reasons.CONFLICT))
        self.leave([*refused, *self.repositories.objections()])

    @property
    def wanted(self) -> list[Change]:
        return [change for change in self._all if change not in self._left]

    @property
    def left(self) -> list[tuple[Change, str]]:
        """Of the selected changes, those that are left out, with why."""
        pairs = ((change, self._left[change]) for change in self._all if change in self._left)
        return [(c, why) for c, why in pairs if not isinstance(why, reasons.Unselected)]

    @property
    def finished_paths(self) -> set[str]:
        """Those with no change left once `wanted` has been applied."""
        return {c.path for c in self.wanted}.difference(c.path for c in self._left)

    @property
    def is_everything(self) -> bool:
        """Whether nothing that could be applied is left once `wanted` has been."""
        return all(isinstance(why, reasons.Unsupported) for why in self._left.values())

    def leave(self, changes: Iterable[tuple[Change, str]]) -> None:
        """Leave these out, and all that depend on them.

        Call while no change is applied, since it reads the host's files.
        """
        waiting = collections.deque(self._mark_left_out(changes))
        while waiting and len(self._left) < len(self._all):
            change = waiting.popleft()
            waiting += self._mark_left_out(self._held_back_by_path(change))
            waiting += self._mark_left_out(self.repositories.held_by(change, self._left[change]))
            if change.action != "deleted" and change.kind != "directory":
                waiting += self._mark_left_out(self._moves.held_by(change))

    def _mark_left_out(self, changes: Iterable[tuple[Change, str]]) -> list[Change]:
        """Returns those that were not yet left out."""
        new = []
        for change, why in changes:
            if change not in self._left:
                self._left[change] = why
                new.append(change)
        return new

    def _held_back_by_path(self, left: Change) -> Iterator[tuple[Change, str]]:
        if left.action == "deleted":
            if parent := self._deletions.get(os.path.dirname(left.path)):
                yield parent, reasons.NOT_EMPTY
            if successor := self._additions.get(left.path):
                yield successor, "what it replaces was left in place"
        elif left.action == "added":
            for change in self._inside.get(left.path, ()):
                yield change, f"its directory {left.path} was left out"

    @functools.cached_property
    def _moves(self) -> Moves:
        """Only an apply that leaves something out pays for reading contents."""
        return Moves(self._trees, self.wanted, self._is_named)

    def _is_named(self, change: Change) -> bool:
        """Whether the user named its path, or a directory that is deleted with it."""
        gone = (above for above in ancestors(change.path) if above in self._deletions)
        return any(path in self._paths for path in (change.path, *gone))
