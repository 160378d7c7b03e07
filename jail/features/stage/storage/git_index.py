"""What a git index lists, without the cached file times that `git status` rewrites.

The layout is in gitformat-index(5). git itself is not asked, since both the index and the
configuration beside it may come from a jail.
"""

import contextlib
import hashlib
import os
import struct

from jail.features.git.plan.index import HEADER_SIZE, ID_AT, MODE_AT, raw_entry
from jail.features.stage.storage import content
from jail.features.stage.storage.tree import Tree, kind_of

Entries = dict[str, bytes]  # By path: the mode, object name and flags of each merge stage.

_MAX_BYTES = 256 << 20
_HASH_SIZES = (20, 32)


def at(tree: Tree, path: str) -> Entries | None:
    with contextlib.suppress(OSError):
        if (found := tree.stat(path)) and kind_of(found) == "file":
            with tree.open(path) as file:
                return read(file.fileno())
    return None


def read(fd: int) -> Entries | None:
    """None for a split index, and for anything else that is not understood."""
    data = content.whole(fd, _MAX_BYTES)
    if data and data.startswith(b"DIRC"):
        for hash_size in _HASH_SIZES:
            with contextlib.suppress(ValueError, IndexError, struct.error):
                return _parse(data, hash_size)
    return None


def digest(entries: Entries | None) -> str | None:
    if entries is None:
        return None
    return hashlib.sha256(ascii(entries).encode()).hexdigest()


def _parse(data: bytes, hash_size: int) -> Entries:
    version, count = struct.unpack_from(">II", data, 4)
    if version not in (2, 3, 4):
        raise ValueError("unknown version")
    entries: Entries = {}
    start, name = HEADER_SIZE, b""
    for _ in range(count):
        raw = raw_entry(data, start, hash_size, name, is_compressed=version == 4)
        if raw is None:
            raise ValueError("not an entry")
        name, flags_end, following = raw
        value = data[start + MODE_AT : start + MODE_AT + 4] + data[start + ID_AT : flags_end]
        start = following
        path = os.fsdecode(name)
        # A path has at most four merge stages, however often a hostile index repeats it.
        entries[path] = entries.get(path, b"")[-3 * len(value) :] + value
    _check_extensions(data, start, len(data) - hash_size)
    return entries


def _check_extensions(data: bytes, start: int, end: int) -> None:
    while start < end:
        signature, size = struct.unpack_from(">4sI", data, start)
        if signature == b"link":
            raise ValueError("most entries are in another file")
        start += 8 + size
    if start != end:
        raise ValueError("the checksum has another size")
