"""A held directory: the jail has a copy, into which the user's edits flow.

What the jail changes there stays in the copy until `jail apply`.
"""

import hashlib
import os
import stat
from collections.abc import Callable, Collection, Iterator

from jail.errors import JailError
from jail.features.git.storage import layout, setup
from jail.features.git.storage.merging import Merge, Ways, mark
from jail.linux.tree import Tree
from jail.plan.rules import ancestors

MOST_FILES, MOST_BYTES = 10_000, 64 << 20
_PAST_VERSIONS = 32
_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH  # Each side keeps its own.
# Is given a path, and its content and mode in the copy. True lets that change through unreviewed.
Reviewer = Callable[[str, bytes | None, int], bool]


class Held:
    def __init__(
        self, host: Tree, copy: Tree, name: str, record: str, left_out: Collection[str] = ()
    ) -> None:
        """`name` is the directory or file in both trees. `left_out` are paths in them."""
        self.host, self.copy, self.name = host, copy, name
        self._record, self._left_out = record, left_out
        self.directories: list[str] = []  # On both sides, for a watcher.
        self.has_waiting = False  # As of the last `sync`.

    def _files(self, tree: Tree) -> dict[str, os.stat_result]:
        files: dict[str, os.stat_result] = {}
        for path, found in tree.walk(self.name, self._left_out):
            if len(files) > MOST_FILES:
                raise JailError(f"{self.host.top}/{self.name} has more than {MOST_FILES} files")
            if stat.S_ISDIR(found.st_mode):
                self.directories.append(f"{tree.top}/{path}")
            elif stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode):
                files[path] = found
        return files

    def _merge(
        self, past: dict[str, dict[str, str]], listed: list[dict[str, os.stat_result]]
    ) -> Merge[str, str]:
        host, copy = (
            {path: _version(tree, path, found) for path, found in files.items()}
            for tree, files in zip((self.host, self.copy), listed, strict=True)
        )
        return Merge(past.get("host", {}), host, past.get("copy", {}), copy, Ways(outward=False))

    def sync(self, needs_no_review: Reviewer = lambda *_: False, also: object = None) -> list[str]:
        """Returns the paths that have begun to wait. A change of `also` has them reviewed again."""
        self.directories = []
        listed, past = [self._files(self.host), self._files(self.copy)], setup.load(self._record)
        paths = (
            f"{t.top}/{p}"
            for t, files in zip((self.host, self.copy), listed, strict=True)
            for p in files
        )
        self.has_waiting = bool(past.get("told"))
        if (now := mark(paths, also)) == past.get("mark") or not (past or any(listed)):
            return []
        merge = self._merge(past, listed)
        for path in (path for path, found in listed[0].items() if found.st_nlink > 1):
            layout.give_one_name(self.host, path)
        for path, version in merge.inward.items():
            _carry(path, self.host, self.copy)
            merge.note_received(path, version)
        # The versions that the host has had lately, to which a `git stash pop` may return.
        hosts = past.get("hosts", [])
        hosts = list(dict.fromkeys([*map(" ".join, merge.host.items()), *hosts]))
        waiting, is_written = [], bool(merge.inward)
        for path in merge.waiting:
            is_alone = merge.host.get(path) == past.get("host", {}).get(path)
            was_hosts = f"{path} {merge.jail.get(path)}" in hosts
            file = f"{self.host.top}/{path}"
            mode = listed[1][path].st_mode if path in listed[1] else 0
            if is_alone and (was_hosts or needs_no_review(file, _content(self.copy, path), mode)):
                _carry(path, self.copy, self.host)
                merge.note_sent(path, merge.jail.get(path))
                merge.note_received(path, merge.jail.get(path))
                is_written = True
            elif not _is_sample(path):
                waiting.append(path)
        self.has_waiting = bool(waiting)
        facts = {"host": merge.host_next, "copy": merge.jail_next, "told": waiting}
        kept = hosts[: 2 * len(merge.host) + _PAST_VERSIONS]  # A stash may change every file.
        setup.save(self._record, facts | {"hosts": kept, "mark": None if is_written else now})
        return [f"{self.host.top}/{path}" for path in waiting if path not in past.get("told", ())]

    def waiting(self) -> Iterator[tuple[str, bool]]:
        """Each path that the jail has changed, and whether the host has too."""
        past = setup.load(self._record)
        merge = self._merge(past, [self._files(self.host), self._files(self.copy)])
        for path in merge.waiting:
            if not _is_sample(path):
                yield path, merge.host.get(path) != past.get("host", {}).get(path)

    def contents(self, path: str) -> tuple[bytes | None, bytes | None]:
        """The host's, and the jail's."""
        return _content(self.host, path), _content(self.copy, path)

    def send(self, path: str) -> None:
        _carry(path, self.copy, self.host)

    def discard(self) -> None:
        for path, _ in list(self.waiting()):
            _carry(path, self.host, self.copy)


def _is_sample(path: str) -> bool:
    """`git init` makes these, and git never runs them."""
    return path.startswith("hooks/") and path.endswith(".sample")


def _content(tree: Tree, path: str) -> bytes | None:
    return (
        os.fsencode(tree.link(path)) if tree.kind(path) == "link" else tree.read(path, MOST_BYTES)
    )


def _version(tree: Tree, path: str, found: os.stat_result) -> str:
    content = _content(tree, path)
    digest = (
        f"{found.st_size} {found.st_mtime_ns}"
        if content is None
        else hashlib.sha256(content).hexdigest()
    )
    return f"{found.st_mode & (0o170000 | stat.S_IXUSR):o} {digest}"


def _carry(path: str, source: Tree, target: Tree) -> None:
    found, content = source.stat(path), _content(source, path)
    if found is None or target.kind(path) == "directory":
        target.remove(path)
    if found and content is not None:
        for above in reversed(list(ancestors(path))):
            if target.kind(above) not in (None, "directory"):
                target.remove(above)
        old = target.stat(path)
        kept = old.st_mode & _WRITABLE_BY_OTHERS if old and stat.S_ISREG(old.st_mode) else 0
        target.write(path, content, found.st_mode & ~_WRITABLE_BY_OTHERS | kept)
