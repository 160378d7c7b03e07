"""/proc/PID/maps. A process chooses the names in it, which may hold any byte but a newline."""

import os
from collections.abc import Iterator
from typing import NamedTuple


class Mapping(NamedTuple):
    size: int
    is_writable: bool
    device: int
    inode: int
    path: str


def shared(process: str) -> Iterator[Mapping]:
    """The shared mappings of the process with this directory in /proc."""
    with open(f"{process}/maps", "rb") as maps:
        for line in maps:
            span, rights, _, device, inode, *path = line.removesuffix(b"\n").split(maxsplit=5)
            if rights.endswith(b"s"):
                start, end = (int(address, 16) for address in span.split(b"-"))
                major, minor = (int(number, 16) for number in device.split(b":"))
                size, name = end - start, os.fsdecode(b"".join(path))
                yield Mapping(size, b"w" in rights, os.makedev(major, minor), int(inode), name)
