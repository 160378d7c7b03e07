"""What a git index lists, without the cached file times that `git status` rewrites.

The layout is in gitformat-index(5). git itself is not asked, since both the index and the
configuration beside it may come from a jail.
"""

import contextlib
import os
import struct

from jail.stage import content
from jail.stage.tree import Tree, kind_of

Entries = dict[str, bytes]  # By path: the mode, object name and flags of each merge stage.

_MAX_BYTES, _MAX_PATH = 256 << 20, 4096
_HASH_SIZES = (20, 32)
_EXTENDED, _NAME_LENGTH = 0x4000, 0xFFF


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
    import hashlib

    if entries is None:
        return None
    return hashlib.sha256(ascii(entries).encode()).hexdigest()


def _parse(data: bytes, hash_size: int) -> Entries:
    version, count = struct.unpack_from(">II", data, 4)
    if version not in (2, 3, 4):
        raise ValueError("unknown version")
    entries: Entries = {}
    start, name = 12, b""
    for _ in range(count):
        (flags,) = struct.unpack_from(">H", data, start + 40 + hash_size)
        name_at = start + 42 + hash_size + (2 if flags & _EXTENDED else 0)
        value = data[start + 24 : start + 28] + data[start + 40 : name_at]
        if version == 4:
            name, start = _compressed_name(data, name_at, name)
        else:
            end = data.index(b"\0", name_at)
            name, start = data[name_at:end], end + 8 - (end - start) % 8
        if len(name) > _MAX_PATH or min(len(name), _NAME_LENGTH) != flags & _NAME_LENGTH:
            raise ValueError("not an entry")
        path = os.fsdecode(name)
        entries[path] = entries.get(path, b"")[-3 * len(value) :] + value
    _check_extensions(data, start, len(data) - hash_size)
    return entries


def _compressed_name(data: bytes, start: int, previous: bytes) -> tuple[bytes, int]:
    """A count of bytes to drop from the previous name, then what to put in their place."""
    dropped = data[start] & 0x7F
    while data[start] & 0x80 and dropped <= len(previous):
        start += 1
        dropped = (dropped + 1) << 7 | data[start] & 0x7F
    end = data.index(b"\0", start + 1)
    return previous[: len(previous) - dropped] + data[start + 1 : end], end + 1


def _check_extensions(data: bytes, start: int, end: int) -> None:
    while start < end:
        signature, size = struct.unpack_from(">4sI", data, start)
        if signature == b"link":
            raise ValueError("most entries are in another file")
        start += 8 + size
    if start != end:
        raise ValueError("the checksum has another size")
