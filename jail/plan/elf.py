"""What a program needs in order to start, read from its header. The file may be hostile."""

import os
import struct
from typing import NamedTuple

from jail.plan.host import Host

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian: the only kind that the filter lets run.
_PT_LOAD, _PT_DYNAMIC, _PT_INTERP = 1, 2, 3
_DT_STRTAB, _DT_RPATH, _DT_RUNPATH = 5, 15, 29
_SEGMENT = struct.Struct("<I4xQQ8xQ16x")  # type, offset, address, size in the file


class Needs(NamedTuple):
    loader: str | None = None
    library_dirs: tuple[str, ...] = ()
    interpreter: str | None = None  # Of a script.


def needs(host: Host, path: str) -> Needs:
    head = host.read(path, 4096)
    if head.startswith(b"#!"):
        words = os.fsdecode(head[2:256].partition(b"\n")[0].partition(b"\0")[0]).split()
        return Needs(interpreter=words[0] if words else None)
    if not head.startswith(_MAGIC) or len(head) < 64:
        return Needs()
    offset, count = struct.unpack_from("<32xQ16xH", head)
    table = host.read(path, min(count, 64) * _SEGMENT.size, offset)
    segments = list(_SEGMENT.iter_unpack(table[: len(table) - len(table) % _SEGMENT.size]))
    loader = next((_string(host, path, at) for t, at, _, _ in segments if t == _PT_INTERP), "")
    return Needs(loader if loader.startswith("/") else None, _run_path(host, path, segments))


def _string(host: Host, path: str, offset: int) -> str:
    return os.fsdecode(host.read(path, 4096, offset).partition(b"\0")[0])


def _run_path(host: Host, path: str, segments: list[tuple[int, ...]]) -> tuple[str, ...]:
    at, size = next(((at, n) for t, at, _, n in segments if t == _PT_DYNAMIC), (0, 0))
    section = host.read(path, min(size, 8192), at)
    tags = dict(struct.iter_unpack("<qQ", section[: len(section) & ~15]))
    index, strings = tags.get(_DT_RUNPATH, tags.get(_DT_RPATH)), tags.get(_DT_STRTAB, 0)
    for kind, offset, address, length in segments:
        if index is not None and kind == _PT_LOAD and address <= strings < address + length:
            text, origin = (
                _string(host, path, strings - address + offset + index),
                os.path.dirname(path),
            )
            entries = text.replace("${ORIGIN}", origin).replace("$ORIGIN", origin).split(":")
            return tuple(entry for entry in entries if entry.startswith("/"))
    return ()
