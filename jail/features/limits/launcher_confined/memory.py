"""The memory of one process, counted as a cgroup counts it against its limit.

Pages of files are left out, since the kernel drops them when a cgroup is short. A page that
several processes share is split between them.
"""

import re
from collections.abc import Container, Iterable
from typing import NamedTuple

from jail.linux import proc

_FIELD = re.compile(rb"^(\w+):\s+(\d+) kB$", re.MULTILINE)
# In smaps: a shared mapping of memory that no path leads to. Its inode, and its share of the pages.
_NAMELESS = re.compile(
    rb"^\S+ ...s \S+ \S+ (\d+) +(?:/dev/zero \(deleted\)|/memfd:|\[anon_shmem:).*\n"
    rb"(?:.*\n)*?Pss: +(\d+)",
    re.MULTILINE,
)


class Footprint(NamedTuple):
    """In bytes. As `footprint` returns it, each page counts in full."""

    anonymous: int = 0  # With what is swapped out.
    page_tables: int = 0
    shared: int = 0  # Mapped from tmpfs, a memfd, System V or MAP_SHARED | MAP_ANONYMOUS.
    files: int = 0

    @property
    def private(self) -> int:
        return self.anonymous + self.page_tables

    @property
    def total(self) -> int:
        return self.private + self.shared


def _sizes(pid: int, name: str) -> dict[bytes, int]:
    return {field: int(size) * 1024 for field, size in _FIELD.findall(proc.read(pid, name))}


def footprint(pid: int) -> Footprint:
    """Quick, since the kernel keeps these sums. psutil does not tell files from shared memory."""
    sizes = _sizes(pid, "status")
    if b"RssAnon" not in sizes:
        return Footprint()
    anonymous = sizes[b"RssAnon"] + sizes[b"VmSwap"]
    return Footprint(anonymous, sizes[b"VmPTE"], sizes[b"RssShmem"], sizes[b"RssFile"])


def shares(pids: Iterable[int]) -> dict[int, Footprint]:
    """Each process's part of its pages. Slow, since the kernel visits every page."""
    rollups = {pid: _sizes(pid, "smaps_rollup") for pid in pids}
    parts = {}
    for pid, sizes in rollups.items():
        # One that has exited or executed meanwhile has left its part to those read after it.
        part = now = footprint(pid)
        if b"Pss_Anon" in sizes:
            anonymous = min(now.anonymous, sizes[b"Pss_Anon"] + sizes[b"SwapPss"])
            part = now._replace(anonymous=anonymous, shared=min(now.shared, sizes[b"Pss_Shmem"]))
        parts[pid] = part
    return parts


def nameless_shared(pid: int, part: Footprint, counted: Container[int]) -> int:
    """What of `part.shared` is in no object that can be measured whole, as `counted` memfds are."""
    if not part.shared:
        return 0
    if not (mappings := proc.read(pid, "smaps")):
        return footprint(pid).shared
    found = _NAMELESS.findall(mappings)
    return sum(int(size) * 1024 for inode, size in found if int(inode) not in counted)
