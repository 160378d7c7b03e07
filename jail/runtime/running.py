"""Finding the jails that are running on this machine, with psutil. Nothing is kept on disk."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

import psutil


class Running(NamedTuple):
    id: str
    profile: str
    workspace: str
    launcher: psutil.Process
    bwrap: psutil.Process


def jails() -> Iterator[Running]:
    """The caller's own jails; for root, everyone's."""
    ours = os.readlink("/proc/self/ns/pid")
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError, KeyError):
            # A jailed process can take any name and arguments, but not our pid namespace.
            if process.name() != "bwrap" or os.readlink(f"/proc/{process.pid}/ns/pid") != ours:
                continue
            words, launcher = process.cmdline(), process.parent()
            if launcher and launcher.name() == "jail-launcher":
                labels = {
                    words[i + 1]: words[i + 2] for i, w in enumerate(words[:-2]) if w == "--setenv"
                }
                names = (labels[f"JAIL_{name}"] for name in ("ID", "PROFILE", "WORKSPACE"))
                yield Running(next(names), next(names), next(names), launcher, process)


def describe(jail: Running) -> dict[str, object]:
    """Raises psutil.Error if the jail has just ended."""
    commands, cpu_time, memory = [], sum(jail.launcher.cpu_times()[2:4]), 0
    plumbing = {jail.bwrap, *jail.bwrap.children()}
    plumbing |= {
        p for init in plumbing for p in init.children() if p.name() == "cat" and _is_holder(p)
    }
    members = [p for p in jail.launcher.children(recursive=True) if p not in plumbing]
    for process in members:
        with contextlib.suppress(psutil.Error), process.oneshot():
            cpu_time += sum(process.cpu_times()[:4])
            memory += process.memory_info().rss
            if process.parent() not in members:
                commands.append(process.cmdline())
    return {
        "id": jail.id,
        "profile": jail.profile,
        "workspace": jail.workspace,
        "pid": jail.launcher.pid,
        "age": time.time() - jail.launcher.create_time(),
        "processes": len(members),
        "cpu_time": cpu_time,
        "memory": memory,
        "commands": commands,
    }


def _is_holder(process: psutil.Process) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{process.pid}/status", "rb") as status:
        return any(line.startswith(b"NSpid") and line.endswith(b"\t2\n") for line in status)
    return False


def kill(jail: Running) -> None:
    """Kill the jail's init, which takes everything in it along, and wait until it has."""
    with contextlib.suppress(psutil.NoSuchProcess):
        inits = jail.bwrap.children()
        for process in inits:
            process.kill()
        psutil.wait_procs([*inits, jail.launcher], timeout=5)
