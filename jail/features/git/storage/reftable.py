"""Masking the logins in the reflogs of one table of a reftable.

Git cannot be asked to, as it does not list an expired entry that a table still holds. A table has
a header, the refs, the reflogs, their optional index, and a footer that says where each begins.
A block of reflogs is a `g`, its unpacked length in three bytes, and a zlib stream.
"""

import re
import zlib
from collections.abc import Iterator

from jail.policy.git_logins import has_login

_MOST_UNPACKED = 64 << 20
_FOOTER_AFTER_HEADER = 44  # It repeats the header, and has five positions and a checksum.


def masked(table: bytes) -> bytes | None:
    """None if it has no login. Raises ValueError if it cannot be read."""
    header = 24 if table[4:5] == b"\1" else 28
    start = int.from_bytes(table[-20:-12]) or header
    blocks = list(_blocks(table, start))
    if not any(has_login(entries) for _, entries in blocks):
        return None
    packed = (head + zlib.compress(_with_stars(entries)) for head, entries in blocks)
    footer = table[-header - _FOOTER_AFTER_HEADER : -12] + bytes(8)  # The blocks move, so no index.
    return b"".join([table[:start], *packed, footer, zlib.crc32(footer).to_bytes(4)])


def _blocks(table: bytes, at: int) -> Iterator[tuple[bytes, bytes]]:
    room = _MOST_UNPACKED
    while table[at : at + 1] == b"g":
        head, stream = table[at : at + 4], zlib.decompressobj()
        length = int.from_bytes(head[1:]) + 1
        packed = table[at + 4 : at + 2 * length + 64]  # Packing never makes it longer than this.
        try:
            yield head, stream.decompress(packed, length)
        except zlib.error as error:
            raise ValueError(error) from None
        at, room = at + 4 + len(packed) - len(stream.unused_data), room - length
        if room < 0 or not stream.eof:
            raise ValueError("its reflogs are too long, or cut short")


def _with_stars(entries: bytes) -> bytes:
    """Each entry keeps its length, which is stored before it."""
    return re.sub(rb"(?<=\w://)[^/\s]*(?=@)", lambda login: b"*" * len(login[0]), entries)
