"""Removing and sizing a jail's trees. coreutils follow no link, and cope with any depth."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from subprocess import CompletedProcess

ENVIRONMENT = {"PATH": f"{os.defpath}:/run/current-system/sw/bin"}


def run(*command: str, fds: Sequence[int] = ()) -> "CompletedProcess[bytes]":
    import subprocess

    return subprocess.run(command, env=ENVIRONMENT, cwd="/", capture_output=True, pass_fds=fds)


# It opens up only directories, since a file may have another name in a tree that stays.
REMOVE = """
rm -rf -- "$@" 2>/dev/null || {
    find "$@" -type d ! -perm -700 -execdir chmod u+rwx {} ";" 2>/dev/null
    rm -rf -- "$@"
}
"""


def remove(*trees: str) -> str:
    """Remove these absolute paths, whatever modes they have. Returns what `rm` complained of."""
    return os.fsdecode(run("/bin/sh", "-c", REMOVE, "jail-remove", *trees).stderr)


def size(path: str) -> int:
    """Bytes on disk."""
    kibibytes = run("du", "-sk", "--", path).stdout.partition(b"\t")[0]
    return int(kibibytes or 0) * 1024
