"""The checksums that the package manager recorded for the files that it put into /etc.

dpkg and apk each keep them in one text file. rpm has a database and pacman a file for each
package, which are too slow to read at every launch.
"""

import binascii
import hashlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from jail.plan.draft import Draft

_LARGEST_RECORD = 1 << 26
# For speed, these sections of Debian's are passed over. Their programs run a machine or a desktop.
_UNUSED_SECTIONS = frozenset(
    {"admin", "comm", "gnome", "httpd", "kde", "kernel", "mail", "net", "sound", "x11", "xfce"}
)
# ucf also records files that were generated from an administrator's answers. These are templates.
_FROM_TEMPLATES = ("/etc/php/", "/etc/R/")


class Checksum(NamedTuple):
    algorithm: str
    digest: str  # In hexadecimal.

    def matches(self, content: bytes) -> bool:
        made = hashlib.new(self.algorithm, content, usedforsecurity=False)
        return made.hexdigest() == self.digest


def in_etc(draft: Draft) -> dict[str, Checksum]:
    """By path. A record that is missing, or that a jail could write, has none."""
    readers = {
        "/var/lib/dpkg/status": _of_dpkg,
        "/var/lib/ucf/hashfile": _of_ucf,
        "/lib/apk/db/installed": _of_apk,
    }
    recorded: dict[str, Checksum] = {}
    for record, reader in readers.items():
        found = draft.host.resolve(record)
        if found.is_file and draft.accepts(found, record):
            recorded.update(reader(draft.host.read(record, _LARGEST_RECORD)))
    return {path: checksum for path, checksum in recorded.items() if path.startswith("/etc/")}


def _of_dpkg(status: bytes) -> Iterator[tuple[str, Checksum]]:
    """Each line of a Conffiles field has a path and an MD5, then any flag, such as `obsolete`."""
    end = 0
    while (field := status.find(b"\nConffiles:\n", end)) >= 0:
        head = status[status.rfind(b"\n\n", 0, field) + 1 : field + 1]
        end = status.find(b"\n\n", field) % (len(status) + 1)  # The last has no empty line.
        section = head.partition(b"\nSection: ")[2].partition(b"\n")[0].rpartition(b"/")[2]
        if os.fsdecode(section) in _UNUSED_SECTIONS or b" installed\n" not in head:
            continue
        for line in os.fsdecode(status[field:end]).split("\n")[2:]:
            if not line.startswith(" "):
                break
            path, _, digest = line[1:].rpartition(" ")
            if len(digest) == 32:
                yield path, Checksum("md5", digest)


def _of_ucf(hashes: bytes) -> Iterator[tuple[str, Checksum]]:
    for line in os.fsdecode(hashes).split("\n"):
        digest, _, path = line.partition("  ")
        if path.startswith(_FROM_TEMPLATES):
            yield path, Checksum("md5", digest)


def _of_apk(installed: bytes) -> Iterator[tuple[str, Checksum]]:
    """`F:` names a directory, `R:` a file in that, and `Z:Q1` the file's SHA-1, in base64."""
    for part in installed.split(b"\nF:etc")[1:]:
        directory, *lines = os.fsdecode(part.partition(b"\nF:")[0]).split("\n")
        name = ""
        for line in lines:
            if line.startswith("R:"):
                name = line[2:]
            elif line.startswith("Z:Q1"):
                try:
                    digest = binascii.a2b_base64(line[4:]).hex()
                except ValueError:
                    continue
                yield f"/etc{directory}/{name}", Checksum("sha1", digest)
