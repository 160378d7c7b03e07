"""Showing changes to a person. Every line comes out printable."""

import contextlib
import difflib
import os
import time
from collections.abc import Iterator
from hashlib import sha256

from jail.errors import JailError
from jail.features.git.storage.commits import Wanted
from jail.features.git.storage.review import Item
from jail.features.git.storage.setup import name_for
from jail.features.stage.storage.changes import Change, Comparison
from jail.features.stage.storage.contents import Contents
from jail.linux.tree import Tree
from jail.text import printable

_MAX_BYTES, _MAX_LINES = 1 << 20, 20_000
_PATIENCE = 1.0
_SNIFF = 8192
_IN_A_COMMIT = " " * 5  # It starts the lines of a commit's patch, which not every diff shows.


class _Matcher(difflib.SequenceMatcher[str]):
    """difflib can take hours. When time is up, what is left shows as removed and added."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__(None, old, new)
        self._deadline = time.thread_time() + _PATIENCE

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> difflib.Match:
        if time.thread_time() > self._deadline:
            return difflib.Match(alo, blo, 0)
        return super().find_longest_match(alo, ahi, blo, bhi)


def _span(start: int, end: int) -> str:
    """A hunk's range. Lines count from 1, and an empty range names the line before it."""
    if end == start:
        return f"{start},0"
    if end == start + 1:
        return f"{end}"
    return f"{start + 1},{end - start}"


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    for group in _Matcher(old, new).get_grouped_opcodes():
        yield f"@@ -{_span(group[0][1], group[-1][2])} +{_span(group[0][3], group[-1][4])} @@"
        for tag, a, a_end, b, b_end in group:
            if tag == "equal":
                yield from (" " + line for line in old[a:a_end])
            else:
                yield from ("-" + line for line in old[a:a_end])
                yield from ("+" + line for line in new[b:b_end])


def _summary(change: Change, contents: Contents) -> str:
    notes = []
    if change.old_mode not in (None, change.mode):
        notes.append(f"mode {change.old_mode:o} -> {change.mode:o}")
    elif change.action == "added" and change.kind == "file" and change.mode & 0o111:
        notes.append(f"mode {change.mode:o}")
    if change.kind == "link" and change.action != "deleted":
        notes.append(f"link to {_link(change, contents)}")
    if change.kind == "special":
        notes.append("stays private" if change in contents.items else "special file")
    if change.merged:
        notes.append("merged with the host's edit")
    if change.executed:
        notes.append("THE HOST WOULD EXECUTE THIS")
    if change.conflict:
        notes.append("CONFLICT: changed on the host")
    line = f"{change.action:<8}{change.path}"
    if change.kind == "directory":
        line += "/"
    if notes:
        line += f"  ({'; '.join(notes)})"
    return printable(line)


def _link(change: Change, contents: Contents) -> str:
    if (item := contents.items.get(change)) and item.contents:
        return os.fsdecode(item.contents()[1] or b"")
    return contents.files.staged.link(change.path) if contents.files else ""


def _of_item(change: Change, item: Item, wanted: Wanted) -> Iterator[str]:
    if item.story:
        yield printable(f"In {change.path}:")
        try:
            yield from (printable(f" {line}", keep="\t") for line in item.story(wanted))
        except JailError as error:
            yield printable(f"Cannot show it: {error}")
    elif item.contents and _has_content(change):
        old, new = item.contents()
        if new is None:
            yield printable(f"Cannot show {change.path}: it is sparse, too large or unreadable")
        else:
            yield from _compared(change, old or b"", new)


def _content(tree: Tree, path: str) -> bytes:
    with tree.open(path) as file:
        start = file.read(_SNIFF)
        if b"\0" in start:  # Binary, and perhaps one long hole.
            return start
        return start + file.read(_MAX_BYTES + 1 - len(start))


def _lines(content: bytes) -> list[str]:
    *lines, unfinished = os.fsdecode(content).split("\n")
    if unfinished:
        lines.append(f"{unfinished}\0")  # Text has no NUL, so one can mark the missing newline.
    return lines


class Diff:
    """Shows changes, and remembers what it has read for each, as a command may be changing them."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._summaries: dict[Change, str] = {}
        self._digests: dict[Change, str] = {}  # Of each file's new content, and each item's lines.
        self._firsts: dict[int, Change] = {}  # By inode, so that a large file is shown once.

    def summary(self, change: Change) -> str:
        if change not in self._summaries:
            self._summaries[change] = _summary(change, self._contents)
        return self._summaries[change]

    def body(self, change: Change, wanted: Wanted) -> Iterator[str]:
        """`wanted` says of which of a commit's files to show the content."""
        if item := self._contents.items.get(change):
            lines = list(_of_item(change, item, wanted))
            self._digests[change] = name_for([x for x in lines if not x.startswith(_IN_A_COMMIT)])
            yield from lines
        elif _has_content(change):
            try:
                yield from self._unified(change)
            except OSError as error:
                yield f"Cannot show {printable(change.path)}: {error.strerror}"

    def version(self, change: Change) -> str:
        """A digest of the change as this diff has shown it, or else as it is now."""
        if item := self._contents.items.get(change):
            if not item.version and change not in self._digests:
                list(self.body(change, lambda _: False))
            return name_for(self.summary(change), item.version or self._digests[change])
        if _has_content(change) and change not in self._digests:
            with contextlib.suppress(OSError):
                self._read(change)
        return name_for(self.summary(change), self._digests.get(change))

    @property
    def _trees(self) -> Comparison:
        assert self._contents.files is not None
        return self._contents.files

    def _read(self, change: Change) -> bytes | Change:
        """The new content, or the change in which it was read under another name."""
        self._digests[change] = "unreadable"
        found = self._trees.staged.stat(change.path)
        if found and found.st_size > _SNIFF:
            first = self._firsts.setdefault(found.st_ino, change)
            if first != change:
                self._digests[change] = self._digests[first]
                return first
        merged = self._trees.merges.get(change.path)
        new = _content(self._trees.staged, change.path) if merged is None else merged
        unread = (found.st_size, found.st_mtime_ns) if found and len(new) < found.st_size else ()
        self._digests[change] = f"{sha256(new).hexdigest()} {unread}"
        return new

    def _unified(self, change: Change) -> Iterator[str]:
        name, new = printable(change.path), self._read(change)
        if isinstance(new, Change):
            yield f"File {name} is a hard link to {printable(new.path)}"
            return
        old = b"" if change.action == "added" else _content(self._trees.host, change.path)
        if old == new and b"\0" in old and not self._trees.same_content(change.path):
            yield f"Binary file {name} differs"
        else:
            yield from _compared(change, old, new)


def _has_content(change: Change) -> bool:
    return change.kind == "file" and change.action != "deleted"


def _compared(change: Change, old: bytes, new: bytes) -> Iterator[str]:
    name, added = printable(change.path), change.action == "added"
    if b"\0" in old or b"\0" in new:
        if old != new:
            yield f"Binary file {name} differs"
    elif any(len(text) > _MAX_BYTES or text.count(b"\n") > _MAX_LINES for text in (old, new)):
        yield f"File {name} is too large to show"
    elif old != new:
        yield from ("--- /dev/null" if added else f"--- a/{name}", f"+++ b/{name}")
        yield from hunks(old, new)


def hunks(old: bytes, new: bytes) -> Iterator[str]:
    for line in _hunks(_lines(old), _lines(new)):
        yield printable(line.removesuffix("\0"), keep="\t")
        if line.endswith("\0"):
            yield "\\ No newline at end of file"
