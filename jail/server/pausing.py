"""Pausing a jail's commands, from a helper process that ends when the pause does.

SIGSTOP is not enough: a timer can send SIGCONT, and a shell would report its jobs stopped. A ptrace
stop ends only when the tracer lets go, and the kernel lets go for a helper that was killed.
"""

import contextlib
import os
import re
import signal
import stat
import time
from collections.abc import Container, Iterator

from jail.errors import JailError
from jail.linux import kernel, mappings, proc, ptrace
from jail.linux.calls import memfd_create

_PATIENCE = 10.0
_LAST_OF_BUBBLEWRAP = 2
_IN_VFORK = (b"kernel_clone", b"wait_for_vfork_done")


def _numbers(directory: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(directory) if name.isdigit()]
    except (FileNotFoundError, ProcessLookupError):
        return []


def _is_at_rest(task: str) -> bool:
    """The parent of a vfork cannot stop, but it waits for its child, which has."""
    state = proc.state(task)
    return state in b"tTZX" or (state == b"D" and proc.read(task, "wchan") in _IN_VFORK)


def _may_carry_descriptors(task: str, fd: int) -> bool:
    """For a socket. Before Linux 6.1, the count leaves out connections that await `accept`."""
    count = rb"[1-9]" if kernel.is_at_least(6, 1) else rb"\d"
    return bool(re.search(rb"scm_fds: " + count, proc.read(task, f"fdinfo/{fd}")))


class Pause:
    def __init__(self, init: int) -> None:
        self._init, self._namespace = init, os.readlink(f"/proc/{init}/ns/pid")
        self._proc = f"/proc/{init}/root/proc"
        self._seized: set[int] = set()
        self._signalled: set[int] = set()
        self._is_loose = False  # Whether something other than `end` could let a command go on.

    def _commands(self) -> list[int]:
        """By their pids in the jail."""
        return [pid for pid in _numbers(self._proc) if pid > _LAST_OF_BUBBLEWRAP]

    def _tasks(self) -> set[str]:
        tops = (f"{self._proc}/{pid}/task" for pid in self._commands())
        return {f"{top}/{tid}" for top in tops for tid in _numbers(top)}

    def _on_host(self) -> Iterator[tuple[int, int]]:
        """Each thread with its process, by the host's numbers."""
        for pid in _numbers("/proc"):
            for tid in _numbers(f"/proc/{pid}/task"):
                try:
                    if os.readlink(f"/proc/{pid}/task/{tid}/ns/pid") != self._namespace:
                        break
                except PermissionError:
                    break
                except OSError:  # It has ended, but its other threads may live on.
                    continue
                if pid != self._init:
                    yield tid, pid

    def begin(self, patience: float = _PATIENCE) -> None:
        """Returns once no command runs. Call it again to stop those that began since."""
        deadline = time.monotonic() + patience
        while self._commands():
            for tid, pid in self._on_host():
                if tid not in self._seized:
                    self._stop(tid, pid)
            tasks = self._tasks()
            if all(map(_is_at_rest, tasks)) and self._tasks() <= tasks:
                return
            if time.monotonic() > deadline:
                raise JailError(f"a command did not pause within {patience:g} s")
            time.sleep(0.001)

    def _stop(self, tid: int, pid: int) -> None:
        try:
            ptrace.interrupt(tid)
            self._seized.add(tid)
        except ProcessLookupError:
            return
        except OSError:  # It has a tracer already, or the host allows none.
            state = proc.state(f"/proc/{pid}/task/{tid}")
            self._is_loose |= state not in b"ZX"
            if state not in b"tTZX":
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGSTOP)
                    self._signalled.add(pid)

    def may_have_open(self, inodes: Container[int], patience: float) -> bool:
        """Whether a command has one of these open or as its directory. True if it is not known."""
        deadline = time.monotonic() + patience
        if self._is_loose:
            return True
        for task in self._tasks():
            try:
                if any(os.stat(f"{task}/{name}").st_ino in inodes for name in ("cwd", "root")):
                    return True
                for fd in _numbers(f"{task}/fd"):
                    found = os.stat(f"{task}/fd/{fd}")
                    is_carrier = stat.S_ISSOCK(found.st_mode) and _may_carry_descriptors(task, fd)
                    if found.st_ino in inodes or is_carrier or time.monotonic() > deadline:
                        return True
            except OSError:
                if proc.state(task) not in b"ZX":
                    return True
        return False

    def has_shared_mappings(self) -> bool:
        """Whether a command can write to a file on disk without changing the file's times."""
        in_memory = self._devices_in_memory()
        for pid in self._commands():
            with contextlib.suppress(OSError):  # It has ended.
                for mapping in mappings.shared(f"{self._proc}/{pid}"):
                    if mapping.is_writable and mapping.device not in in_memory:
                        return True
        return False

    def _devices_in_memory(self) -> set[int]:
        """That of the jail's /tmp and /dev/shm, and the kernel's own for anonymous memory."""
        with open(memfd_create("sample"), "rb") as anonymous:
            found = os.stat(f"/proc/{self._init}/root/dev/shm"), os.fstat(anonymous.fileno())
        return {each.st_dev for each in found}

    def end(self) -> None:
        """The traced threads go on when this process exits."""
        for pid in self._signalled:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
