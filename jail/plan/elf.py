"""What a program needs in order to start, read from its header. The file may be hostile."""

import os
import struct
from typing import NamedTuple

from jail.plan.host import Host

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian: the only kind that the filter lets run.
_PT_LOAD, _PT_DYNAMIC, _PT_INTERP = 1, 2, 3
_DT_NEEDED, _DT_STRTAB, _DT_RPATH, _DT_RUNPATH = 1, 5, 15, 29
_SEGMENT = struct.Struct("<I4xQQ8xQ16x")  # type, offset, address, size in the file


class Needs(NamedTuple):
    loader: str | None = None
    library_dirs: tuple[str, ...] = ()
    interpreter: str | None = None  # Of a script.
    libraries: tuple[str, ...] = ()  # By name. Read only if there are `library_dirs`.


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
    dynamic = _dynamic(host, path, segments)
    return dynamic._replace(loader=loader) if loader.startswith("/") else dynamic


def _string(host: Host, path: str, offset: int) -> str:
    return os.fsdecode(host.read(path, 4096, offset).partition(b"\0")[0])


def _dynamic(host: Host, path: str, segments: list[tuple[int, ...]]) -> Needs:
    """The run path and the libraries in the dynamic section."""
    at, size = next(((at, n) for t, at, _, n in segments if t == _PT_DYNAMIC), (0, 0))
    section = host.read(path, min(size, 8192), at)
    entries = list(struct.iter_unpack("<qQ", section[: len(section) & ~15]))
    tags = dict(entries)
    index, strings = tags.get(_DT_RUNPATH, tags.get(_DT_RPATH)), tags.get(_DT_STRTAB, 0)
    for kind, offset, address, length in segments:
        if index is not None and kind == _PT_LOAD and address <= strings < address + length:
            start, origin = strings - address + offset, os.path.dirname(path)
            text = _string(host, path, start + index)
            listed = text.replace("${ORIGIN}", origin).replace("$ORIGIN", origin).split(":")
            names = (_string(host, path, start + at) for tag, at in entries if tag == _DT_NEEDED)
            directories = tuple(entry for entry in listed if entry.startswith("/"))
            return Needs(library_dirs=directories, libraries=tuple(names))
    return Needs()
