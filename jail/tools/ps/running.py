"""Finding the jails that are running on this machine, with psutil. Nothing is kept on disk."""

import collections
import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil

from jail.errors import SetupError
from jail.features.limits.launcher_confined import memory
from jail.features.network import publishing
from jail.linux import proc
from jail.linux.calls import pidfd_open
from jail.linux.descriptors import closing, readable


class Running(NamedTuple):
    labels: dict[str, str]
    init: psutil.Process
    members: list[psutil.Process]  # Without init and the holder.

    @property
    def id(self) -> str:
        return self.labels["JAIL_ID"]


def jails() -> Iterator[Running]:
    """The caller's own jails; for root, everyone's. A jailed process cannot be pid 1 of one."""
    namespaces = collections.defaultdict[str, dict[int, psutil.Process]](dict)
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            namespace = os.readlink(f"/proc/{process.pid}/ns/pid")
            namespaces[namespace][proc.pids(process.pid)[-1]] = process
    for processes in namespaces.values():
        with contextlib.suppress(psutil.Error, KeyError):
            words = processes[1].cmdline()
            triples = zip(words, words[1:], words[2:], strict=False)
            labels = {name: value for option, name, value in triples if option == "--setenv"}
            if labels.keys() >= {"JAIL_ID", "JAIL_PROFILE", "JAIL_WORKSPACE"}:
                yield Running(labels, processes[1], [p for n, p in processes.items() if n > 2])


def describe(jail: Running) -> dict[str, Any]:
    """Raises psutil.Error if the jail has just ended."""
    commands, cpu_time = [], 0.0
    shares = memory.shares(process.pid for process in jail.members)
    for process in jail.members:
        with contextlib.suppress(psutil.Error), process.oneshot():
            cpu_time += sum(process.cpu_times()[:4])
            if process.parent() not in jail.members:
                commands.append(process.cmdline())
    pairs = (pair.partition(":") for pair in jail.labels.get("JAIL_PUBLISHED", "").split())
    ports = {int(own): int(host) for host, _, own in pairs}
    with contextlib.suppress(SetupError):  # A jail that may ask can have gained some.
        ports = publishing.ask(jail.id, None)
    return {
        "id": jail.id,
        "name": jail.labels.get("JAIL_NAME"),
        "agent_id": jail.labels.get("JAIL_AGENT_ID"),
        "task_id": jail.labels.get("JAIL_TASK_ID"),
        "published": [{"host": host, "jail": own} for own, host in ports.items()],
        "profile": jail.labels["JAIL_PROFILE"],
        "workspace": jail.labels["JAIL_WORKSPACE"],
        "pid": jail.init.pid,
        "age": time.time() - jail.init.create_time(),
        "processes": len(jail.members),
        "cpu_time": cpu_time,
        "memory": sum(share.total for share in shares.values()),
        "commands": commands,
    }


def kill(jail: Running) -> None:
    """Kill the jail's init, which takes everything in it along, and wait until it has."""
    if_gone = contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError)
    with if_gone, closing(pidfd_open(jail.init.pid)) as pidfd:
        jail.init.kill()
        readable(pidfd, 10)
