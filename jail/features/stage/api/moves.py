"""Finding the host's files whose content the jail moved into a file that `apply` leaves out.

Overlayfs does not record where a file came from. So, like git, this goes by content: what a
deletion or overwrite would lose is looked for in what each file that was left out would gain.
"""

import collections
import contextlib
import hashlib
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from jail.features.stage.storage import content
from jail.features.stage.storage.change import Change
from jail.features.stage.storage.changes import Comparison
from jail.features.stage.storage.git_state import Role
from jail.features.stage.storage.tree import Tree, kind_of

_SAMPLE = 256  # Lines or words of each file.
_SAMPLE_BYTES = 64 << 10
_START = 256
_FEW_LINES = 8  # A file with fewer is compared word by word.
_MAX_BLOB = 64 << 20
# gzip, zip, xz, zstd, bzip2, 7z and git's packs, which could hold anything.
_ARCHIVES = (b"\x1f\x8b", b"PK\3\4", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh", b"7z\xbc", b"PACK\0")


@dataclass(eq=False)
class _Loss:
    """What one deletion or overwrite would take from the host."""

    change: Change
    pieces: set[int]  # Hashes of lines or words.
    is_total: bool
    found: int = 0


def _data(tree: Tree, path: str, size: int = content.CHUNK) -> Iterator[bytes]:
    """A link's target, or a file's data. Nothing for any other path."""
    with contextlib.suppress(OSError):
        found = tree.stat(path)
        if found and kind_of(found) == "link":
            yield os.fsencode(tree.link(path))
        elif found and kind_of(found) == "file":
            with tree.open(path) as file:
                yield from (data for _, data in content.chunks(file.fileno(), size))


def _lines(data: bytes) -> list[bytes]:
    return [line for raw in data.split(b"\n") if (line := raw.strip(b" \t\r\0"))]


def _pieces(data: bytes) -> set[int]:
    return set(map(hash, itertools.chain(_lines(data), data.split())))


class Moves:
    """`is_named` says whether the user asked for that very path, which overrules a mere guess."""

    def __init__(
        self, trees: Comparison, wanted: list[Change], is_named: Callable[[Change], bool]
    ) -> None:
        self._trees, self._is_named = trees, is_named
        self._linked: dict[tuple[Tree, int], set[int]] = {}
        self._by_piece: dict[int, list[_Loss]] = collections.defaultdict(list)
        self._by_digest: dict[bytes, list[Change]] = collections.defaultdict(list)
        self._by_name: dict[str, list[Change]] = collections.defaultdict(list)
        self._by_start: dict[bytes, list[Change]] = collections.defaultdict(list)
        self._by_blob: dict[str, list[Change]] | None = None
        self._losses = [self._loss(change) for change in wanted if self._destroys(change)]
        self._digests = dict(self._by_digest)  # That one is used up as files are held back.
        self._searched: set[int] = set()
        self._replaced = [loss.change for loss in self._losses if loss.is_total]
        self._unnamed = [c for c in self._replaced if c.action == "deleted" and not is_named(c)]
        for change in self._unnamed:
            self._by_name[os.path.basename(change.path)].append(change)

    def _destroys(self, change: Change) -> bool:
        if change.action == "added" or change.kind not in ("file", "link"):
            return False
        if change.action == "deleted":
            return True
        in_git = self._trees.git.locate(change.path) is not None
        return not in_git and not self._trees.same_content(change.path)

    def _loss(self, change: Change) -> _Loss:
        start = next(_data(self._trees.host, change.path, _SAMPLE_BYTES), b"")
        if digest := self._digest(self._trees.host, change.path):
            self._by_digest[digest].append(change)
        kept = set[int]()
        if change.action == "changed":
            kept = self._all_pieces(self._trees.staged, change.path)
        lines = list(dict.fromkeys(_lines(start)))
        lost = [line for line in lines if hash(line) not in kept]
        is_total = change.action == "deleted" or 2 * len(lost) > len(lines)
        if is_total and 0 < len(start) <= _START and b"\n" not in start:
            self._by_start[start].append(change)
        if is_total and len(lines) < _FEW_LINES:
            lost = [word for word in start.split()[:_SAMPLE] if hash(word) not in kept]
        elif not is_total and (len(lost) < 3 or self._is_named(change)):
            lost = []  # An ordinary edit.
        step = len(lost) // _SAMPLE + 1
        loss = _Loss(change, {hash(piece) for piece in lost[::step]}, is_total)
        for piece in loss.pieces:
            self._by_piece[piece].append(loss)
        return loss

    def _digest(self, tree: Tree, path: str) -> bytes | None:
        with contextlib.suppress(OSError):
            if (found := tree.stat(path)) and kind_of(found) == "file" and found.st_size:
                with tree.open(path) as file:
                    return self._trees.digests.of(file.fileno())
        return None

    def _all_pieces(self, tree: Tree, path: str) -> set[int]:
        """Of a file's start, if it is large. A file with several names is read once."""
        found = tree.stat(path)
        if found is None:
            return set()
        if (tree, found.st_ino) in self._linked:
            return self._linked[tree, found.st_ino]
        pieces = set[int]().union(*map(_pieces, itertools.islice(_data(tree, path), 8)))
        if found.st_nlink > 1:
            self._linked[tree, found.st_ino] = pieces
        return pieces

    def held_by(self, left: Change) -> Iterator[tuple[Change, str]]:
        """The deletions and overwrites whose content may be nowhere but in `left`."""
        if not self._losses or left.action == "deleted" or left.kind not in ("file", "link"):
            return
        for change in self._sources(left):
            if change.path != left.path or change.action == "deleted":
                yield change, f"its content seems to be in {left.path}, left out too; apply both"
        for change in self._possible_sources(left):
            guess = f"its content may be in {left.path}, which is left out"
            yield change, f"{guess}; apply both, or name this path"

    def _sources(self, left: Change) -> Iterator[Change]:
        trees = self._trees
        yield from self._by_digest.pop(self._digest(trees.staged, left.path) or b"", [])
        if where := trees.git.locate(left.path):
            if where.role is Role.OBJECT:  # As after `git stash`.
                yield from self._blobs().pop("".join(where.name.split("/")[-2:]), [])
            if where.role is not Role.OTHER or where.name.endswith(".sample"):
                return
        sources = list(self._containing(left, self._all_pieces(trees.host, left.path)))
        start = next(_data(trees.staged, left.path, _START), b"")[:_START]
        for length in range(1, len(start) + 1):  # A short file that was appended to in mid word.
            sources += self._by_start.pop(start[:length], [])
        yield from sources
        if not sources and self._is_renamed_beyond_recognition(left):
            yield from _drain(self._replaced)

    def _containing(self, left: Change, before: set[int]) -> Iterator[Change]:
        """The files that have now had half of what they lose found."""
        found = self._trees.staged.stat(left.path)
        if found is None or found.st_ino in self._searched:
            return
        self._searched.add(found.st_ino)
        for data in _data(self._trees.staged, left.path):
            for piece in _pieces(data) - before:
                for loss in self._by_piece.pop(piece, []):
                    loss.found += 1
                    if 2 * loss.found >= len(loss.pieces):
                        yield loss.change

    def _is_renamed_beyond_recognition(self, left: Change) -> bool:
        """A new name for some file of the host's, which may be any of those that went."""
        if (left.action, left.kind) != ("added", "file") or left.conflict:
            return False
        digest = self._digest(self._trees.staged, left.path)
        is_unknown = digest is not None and digest not in self._digests
        return is_unknown and self._trees.staged.was_copied_up(left.path)

    def _possible_sources(self, left: Change) -> Iterator[Change]:
        name = os.path.basename(left.path)
        if left.action == "added" or left.conflict:
            yield from self._by_name.pop(name, [])
            yield from self._by_name.pop(os.path.splitext(name)[0], [])
        if self._unnamed and left.kind == "file":
            with self._trees.staged.open(left.path) as file:
                if file.read(8).startswith(_ARCHIVES):
                    yield from _drain(self._unnamed)

    def _blobs(self) -> dict[str, list[Change]]:
        """The files by the names that git would store them under."""
        if self._by_blob is None:
            self._by_blob = collections.defaultdict(list)
            for changes in self._digests.values():
                data = self._trees.host.read(changes[0].path, _MAX_BLOB)
                if data is not None:
                    for algorithm in (hashlib.sha1, hashlib.sha256):
                        name = algorithm(b"blob %d\0%b" % (len(data), data)).hexdigest()
                        self._by_blob[name] += changes
        return self._by_blob


def _drain(changes: list[Change]) -> Iterator[Change]:
    """Each is held back once, however many files are left out."""
    while changes:
        yield changes.pop()
