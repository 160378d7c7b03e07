"""Which changes `apply` brings in. Leaving one out holds back all that depend on it."""

import collections
import os
from collections.abc import Collection, Iterable, Iterator, Sequence

from jail.errors import StageError
from jail.features.stage.api import reasons
from jail.features.stage.storage import old_git
from jail.features.stage.storage.changes import Change
from jail.features.stage.storage.contents import Contents
from jail.plan.rules import ancestors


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


def is_in(path: str, paths: Collection[str]) -> bool:
    return any(each in paths for each in (path, *ancestors(path), "."))


class Choice:
    def __init__(
        self,
        contents: Contents,
        paths: Sequence[str],
        *,
        theirs: Sequence[str] = (),
        is_all_named: bool = False,
    ) -> None:
        self._contents, self._all = contents, contents.changes
        self._named, self._theirs, self._is_all_named = {*paths, *theirs}, theirs, is_all_named
        self._left: dict[Change, str] = {}
        self._deletions = {c.path: c for c in self._all if c.action == "deleted"}
        self._additions = {c.path: c for c in self._all if c.action == "added"}
        self._moves = {item.replaces: c for c, item in contents.items.items() if item.replaces}
        self._inside: dict[str, list[Change]] = collections.defaultdict(list)
        for change in self._additions.values():
            self._inside[os.path.dirname(change.path)].append(change)
        self._recorded = contents.review.recorded_paths() if contents.review else {}
        self._together: dict[str, list[Change]] = collections.defaultdict(list)
        for change in self._all:
            if repository := self._repository_of(change):
                self._together[repository].append(change)
        select(self._all, theirs)  # Which refuses a path that has no change.
        selected = set(select(self._all, [*paths, *theirs] if paths else ()))
        refused: list[tuple[Change, str]] = []
        for change in self._all:
            if change not in selected:
                refused.append((change, reasons.UNSELECTED))
            elif why := self._objection(change):
                refused.append((change, why))
        self.leave(refused)

    def _objection(self, change: Change) -> str | None:
        if change.conflict and not is_in(change.path, self._theirs):
            return reasons.CONFLICT
        if change.kind == "special" and change.action != "deleted":
            return reasons.PRIVATE if change in self._contents.items else reasons.SPECIAL
        if change.executed and not (self._is_all_named or self._is_named(change.path)):
            return reasons.EXECUTED
        return None

    def _is_named(self, path: str) -> bool:
        above = self._named.intersection(ancestors(path))
        return path in self._named or any(map(self._contents.is_in_held_directory, above))

    def _repository_of(self, change: Change) -> str | None:
        """If it is one of the refs, the index and the like, which arrive together."""
        if item := self._contents.items.get(change):
            return item.repository
        is_state = change.kind == "file" and not (change.executed or old_git.is_object(change.path))
        return old_git.repository_of(change.path) if is_state else None

    @property
    def wanted(self) -> list[Change]:
        return [change for change in self._all if change not in self._left]

    @property
    def files(self) -> list[Change]:
        """Those of `wanted` that are among the stage's files."""
        return [change for change in self.wanted if change not in self._contents.items]

    @property
    def left(self) -> list[tuple[Change, str]]:
        """Of the selected changes, those that are left out, with why."""
        pairs = ((change, self._left[change]) for change in self._all if change in self._left)
        return [(c, why) for c, why in pairs if not isinstance(why, reasons.Unselected)]

    @property
    def finished_paths(self) -> set[str]:
        """Those with no change left once `wanted` has been applied."""
        return {c.path for c in self.files}.difference(c.path for c in self._left)

    @property
    def is_everything(self) -> bool:
        """Whether nothing that could be applied is left once `wanted` has been."""
        return all(isinstance(why, reasons.Unsupported) for why in self._left.values())

    def leave(self, changes: Iterable[tuple[Change, str]]) -> None:
        """Leave these out, and all that depend on them."""
        waiting = collections.deque(self.mark_left_out(changes))
        while waiting and len(self._left) < len(self._all):
            change = waiting.popleft()
            waiting += self.mark_left_out(self._held_back_by_path(change))
            waiting += self.mark_left_out(self._held_back_by_git(change))

    def mark_left_out(self, changes: Iterable[tuple[Change, str]]) -> list[Change]:
        """These alone. Returns those that were not yet left out."""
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
            if successor := self._additions.get(left.path) or self._moves.get(left.path):
                yield successor, "what it replaces was left in place"
        elif left.action == "added":
            if left in self._contents.items and (pointer := self._deletions.get(left.path)):
                yield pointer, "the new one in its place was left out"
            for change in self._inside.get(left.path, ()):
                yield change, f"its directory {left.path} was left out"

    def _held_back_by_git(self, left: Change) -> Iterator[tuple[Change, str]]:
        """Without a file that a commit records, the user's next commit would revert it."""
        repositories = [self._repository_of(left), self._recorded.get(left.path)]
        if left.conflict or isinstance(self._left[left], reasons.Unselected):
            repositories += (f"{above}/.git".lstrip("/") for above in (*ancestors(left.path), ""))
        why = f"held back with {left.path}, to keep the repository consistent"
        for repository in filter(None, repositories):
            yield from ((change, why) for change in self._together.pop(repository, ()))
