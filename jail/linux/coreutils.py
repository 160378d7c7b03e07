"""Removing and sizing a jail's trees. coreutils follow no link, and cope with any depth."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from subprocess import CompletedProcess

ENVIRONMENT = {"PATH": f"{os.defpath}:/run/current-system/sw/bin"}


def run(*command: str) -> "CompletedProcess[bytes]":
    import subprocess

    return subprocess.run(command, env=ENVIRONMENT, cwd="/", capture_output=True)


def remove(*trees: str) -> str:
    """Returns what `rm` complained of. It changes modes first, even of a file with other names."""
    run("chmod", "-Rf", "u+rwX", "--", *trees)
    return os.fsdecode(run("rm", "-rf", "--", *trees).stderr)


def size(path: str) -> int:
    """Bytes on disk."""
    kibibytes = run("du", "-sk", "--", path).stdout.partition(b"\t")[0]
    return int(kibibytes or 0) * 1024
