"""All that waits in a stage at one moment: its files, and what its private repositories hold."""

import itertools
import stat

from jail.features.git.storage.review import Item, Review, is_waiting
from jail.features.stage.storage.changes import Change, Comparison
from jail.features.stage.storage.store import Stored
from jail.linux.tree import Kind
from jail.plan.rules import ancestors
from jail.policy import executed

_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}


class Contents:
    """What a live jail holds back has no `files`."""

    def __init__(self, files: Comparison | None) -> None:
        self.files = files
        self.review: Review | None = None
        self.changes = files.changes() if files else []
        self.items: dict[Change, Item] = {}

    def is_in_held_directory(self, path: str) -> bool:
        """One is held by its name, or because a setting or a link leads there."""
        found = {*(self.files.executed_trees if self.files else ())}
        found.update(self.review.held_directories if self.review else ())
        above = itertools.takewhile(
            lambda each: not each.endswith(executed.WORK_TREES), (path, *ancestors(path))
        )
        return any(executed.is_hook_directory(each) or each in found for each in above)

    @classmethod
    def of_stage(cls, stage: Stored, *, locked: bool) -> "Contents":
        may_wait = stage.facts.get("is_open") or is_waiting(stage.git_store)
        found = cls(files := Comparison(stage, locked=locked))
        if (may_wait or files.new_repositories) and (review := files.review):
            new = (
                review.new_repository(p, f"{files.staged.top}/{p}") for p in files.new_repositories
            )
            deleted = {change.path for change in found.changes if change.action == "deleted"}
            paired = (review.pair_with_deletion(item, deleted) for item in new)
            found._add(review, [*paired, *review.items()])
        return found

    @classmethod
    def of_live_jails(cls, review: Review) -> "Contents":
        found = cls(None)
        found._add(review, list(review.items()))
        return found

    def _add(self, review: Review, items: list[Item]) -> None:
        self.review, self.items = review, {_change(item): item for item in items}
        self.changes += self.items


def _change(item: Item) -> Change:
    return Change(
        path=item.path,
        action=item.action,
        kind=_KINDS.get(stat.S_IFMT(item.mode), "special"),
        mode=stat.S_IMODE(item.mode),
        old_mode=item.old_mode and stat.S_IMODE(item.old_mode),
        executed=item.is_held,
        conflict=item.is_conflict,
    )
