"""Looking up a few entries in git's index, whose format is in gitformat-index(5).

`git ls-files` would have to run inside a repository that a jail wrote, and print every entry.
A search of the bytes runs nothing, and skips the entries that do not match.
"""

import hashlib
import os
import stat
import struct
from collections.abc import Collection, Iterator
from typing import NamedTuple

from jail.plan.host import Host

MAX_SIZE = 64 << 20
HEADER_SIZE = 12
MODE_AT, ID_AT = 24, 40
_GITLINK = 0o160000
_ASSUME_UNCHANGED, _EXTENDED, _NAME_LENGTH, _SKIP_WORKTREE = 0x8000, 0x4000, 0xFFF, 0x4000
_MAX_NAME = 4096
_MAX_SEARCHES, _MAX_MATCHES = 16, 10_000  # Past these, one walk through all entries is quicker.


class IndexEntry(NamedTuple):
    name: str
    mode: int
    object_id: str
    is_skipped: bool  # Git has been told not to look at the file.


class Index:
    """A missing or damaged index has no entries."""

    def __init__(self, host: Host, git_dir: str, hash_name: str, limit: int = MAX_SIZE) -> None:
        id_size = 32 if hash_name == "sha256" else 20
        files = [_File(_read(host, f"{git_dir}/index", limit), id_size)]
        for name in files[0].shared_names():
            if host.resolve(f"{git_dir}/{name}").is_file:
                files.append(_File(_read(host, f"{git_dir}/{name}", limit), id_size))
                break
        self.size = sum(len(file.data) for file in files)
        self.is_whole = self.size <= limit
        self._files = files

    def gitlinks(self) -> Iterator[str]:
        """The paths of submodules and embedded repositories, which `git status` enters."""
        for file in self._files:
            entries = file.candidates([_GITLINK.to_bytes(4)], [MODE_AT], in_names=False)
            yield from (entry.name for entry in entries if entry.mode == _GITLINK)

    def at_or_below(self, paths: Collection[str]) -> dict[str, list[IndexEntry]]:
        found: dict[str, dict[str, IndexEntry]] = {path: {} for path in paths}
        needles = [os.fsencode(path) for path in paths]
        for file in reversed(self._files):
            for entry in file.candidates(needles, file.name_offsets, in_names=True):
                path = entry.name
                while path and path not in found:
                    path = path.rpartition("/")[0]
                if path:
                    found[path][entry.name] = entry
        return {path: list(entries.values()) for path, entries in found.items()}


def _read(host: Host, path: str, limit: int) -> bytes:
    start = host.read(path, 1 << 16)
    return start if len(start) < 1 << 16 else host.read(path, limit + 1)


class _File:
    def __init__(self, data: bytes, id_size: int) -> None:
        self.data, self._id_size = data, id_size
        self._flags_at = ID_AT + id_size
        self.name_offsets = [self._flags_at + 2, self._flags_at + 4]
        self._is_compressed = data[4:8] == b"\0\0\0\4"  # Names then depend on the ones before.

    def shared_names(self) -> Iterator[str]:
        """What the other half may be called, if this is a split index."""
        at = len(self.data)
        for _ in range(_MAX_SEARCHES):
            if (at := self.data.rfind(b"link\0", 0, at)) < 0:
                return
            yield f"sharedindex.{self.data[at + 8 : at + 8 + self._id_size].hex()}"

    def candidates(
        self, needles: list[bytes], offsets: list[int], *, in_names: bool
    ) -> Iterator[IndexEntry]:
        """At least the entries that have one of `needles` at one of `offsets`."""
        if len(needles) > _MAX_SEARCHES or (self._is_compressed and in_names):
            return self._walk()
        matches = [at for needle in needles for at in self._matches(needle)]
        if len(matches) >= _MAX_MATCHES or (self._is_compressed and matches):
            return self._walk()
        starts = (at - offset for at in matches for offset in offsets)
        aligned = (at for at in starts if at >= HEADER_SIZE and (at - HEADER_SIZE) % 8 == 0)
        return (read[0] for at in aligned if (read := self._entry(at, b"")))

    def _matches(self, needle: bytes) -> Iterator[int]:
        at = 0
        for _ in range(_MAX_MATCHES):
            if (at := self.data.find(needle, at + 1)) < 0:
                return
            yield at

    def _walk(self) -> Iterator[IndexEntry]:
        at, name = HEADER_SIZE, b""
        for _ in range(int.from_bytes(self.data[8:HEADER_SIZE])):
            if (read := self._entry(at, name)) is None:
                return
            entry, name, at = read
            yield entry

    def _entry(self, start: int, previous: bytes) -> tuple[IndexEntry, bytes, int] | None:
        """The entry at `start`, its name as bytes, and where the next one starts."""
        raw = raw_entry(self.data, start, self._id_size, previous, self._is_compressed)
        if raw is None:
            return None
        data, (name, _, following) = self.data, raw
        mode = int.from_bytes(data[start + MODE_AT : start + MODE_AT + 4])
        if mode > 0xFFFF or not stat.S_IFMT(mode):
            return None
        flags, more_flags = struct.unpack_from("!HH", data, start + self._flags_at)
        skipped = flags & _ASSUME_UNCHANGED or (flags & _EXTENDED and more_flags & _SKIP_WORKTREE)
        object_id = data[start + ID_AT : start + self._flags_at].hex()
        return IndexEntry(os.fsdecode(name), mode, object_id, bool(skipped)), name, following


def raw_entry(
    data: bytes, start: int, id_size: int, previous: bytes, is_compressed: bool
) -> tuple[bytes, int, int] | None:
    """The name of the entry at `start`, where its flags end, and where the next entry starts.

    None if no entry can start there. In a compressed index (version 4), a name is a count of bytes
    to drop from the `previous` one, then what to put in their place.
    """
    flags_at = start + ID_AT + id_size
    if flags_at + 4 > len(data):
        return None
    flags = int.from_bytes(data[flags_at : flags_at + 2])
    flags_end = flags_at + (4 if flags & _EXTENDED else 2)
    prefix, name_at = b"", flags_end
    if is_compressed:
        dropped, name_at = _number(data, flags_end)
        prefix = previous[: max(len(previous) - dropped, 0)]
    end = data.find(b"\0", name_at, name_at + _MAX_NAME - len(prefix))
    if end < 0:
        return None
    name = prefix + data[name_at:end]
    if min(len(name), _NAME_LENGTH) != flags & _NAME_LENGTH:
        return None
    following = end + 1 if is_compressed else start + ((end - start + 8) & ~7)
    return name, flags_end, following


def _number(data: bytes, at: int) -> tuple[int, int]:
    """A number of variable width, and where it ends. No name is long enough to need three bytes."""
    first = int.from_bytes(data[at : at + 1])
    if first < 0x80:
        return first, at + 1
    return ((first & 0x7F) + 1 << 7) + int.from_bytes(data[at + 1 : at + 2]), at + 2


def blob_id(content: bytes, hash_name: str) -> str:
    blob = b"blob %d\0%s" % (len(content), content)
    return hashlib.new(hash_name, blob, usedforsecurity=False).hexdigest()
