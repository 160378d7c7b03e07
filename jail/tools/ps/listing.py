"""`jail.running`: what `jail ps` shows, for a program."""

import contextlib
from dataclasses import dataclass
from typing import Any

import psutil

from jail.tools.ps.running import describe, jails


@dataclass(frozen=True, kw_only=True)
class JailInfo:
    """A running jail. `commands` has the arguments of its topmost processes, which it can forge."""

    id: str
    name: str | None
    agent_id: str | None
    task_id: str | None
    profile: str
    workspace: str  # On the host, or "(scratch)".
    published: dict[int, int]  # As `Jail.published`.
    pid: int  # Of its first process.
    age: float
    processes: int
    cpu_time: float
    memory: int
    commands: list[list[str]]


def descriptions() -> list[dict[str, Any]]:
    found = []
    for jail in jails():
        with contextlib.suppress(psutil.Error):
            found.append(describe(jail))
    return found


def running() -> list[JailInfo]:
    """Your running jails, with a name or without. Root sees everyone's."""
    found = descriptions()
    for each in found:
        each["published"] = {port["jail"]: port["host"] for port in each["published"]}
    return [JailInfo(**each) for each in found]
