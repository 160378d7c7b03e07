"""Which deletions may be half of a move. An overlay does not record that, so the content tells."""

import collections
import contextlib
import functools
import os

from jail.features.stage.storage.changes import Change, Comparison
from jail.linux.tree import Tree


class Moves:
    """It reads only files whose sizes match, and each of those once."""

    def __init__(self, files: Comparison, changes: list[Change]) -> None:
        self._files, self._changes = files, changes
        self._by_content: dict[bytes, list[Change]] = collections.defaultdict(list)

    @functools.cached_property
    def _unread_by_size(self) -> dict[int, list[Change]]:
        found = collections.defaultdict(list)
        for change in self._changes:
            is_deleted = change.action == "deleted" and change.kind in ("file", "link")
            if is_deleted and (old := self._files.host.stat(change.path)):
                found[old.st_size].append(change)
        return found

    def former_places(self, new: Change) -> list[Change]:
        """The deletions of what had the content that `new` brings. Each is given only once."""
        brings_content = new.action != "deleted" and new.kind in ("file", "link")
        found = self._files.staged.stat(new.path) if brings_content else None
        if found is None or found.st_size not in self._unread_by_size:
            return []
        unread = self._unread_by_size[found.st_size]
        while unread:
            with contextlib.suppress(OSError):
                old = unread.pop()
                self._by_content[self._content(self._files.host, old)].append(old)
        with contextlib.suppress(OSError):
            return self._by_content.pop(self._content(self._files.staged, new), [])
        return []

    def _content(self, tree: Tree, change: Change) -> bytes:
        if change.kind == "link":
            return os.fsencode(tree.link(change.path))
        with tree.open(change.path) as file:
            if not file.peek(1):  # Empty files are all alike, so their names must be too.
                return os.fsencode(os.path.basename(change.path))
            return self._files.digests.of(file.fileno())
