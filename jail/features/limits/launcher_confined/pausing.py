"""Stopping a jail that has used more than its share of the CPUs, unseen by job control.

A parent learns of a stop only by waiting while its child is stopped. So a process is stopped only
once its parent is, and goes on before that does.
"""

import contextlib
import signal
import time
from collections.abc import Container, Mapping

from jail.features.limits.launcher_confined.sampling import Usage
from jail.launcher.confined import processes
from jail.linux import proc

_STOPS = {signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_STOPPED, _CANNOT_WAIT = b"Tt", b"TtDZX"
_TIME_TO_STOP = 0.002  # In one call, as the launcher has deadlines to keep.
_PATIENCE = 0.25  # Then a parent that has not stopped shields its children no longer.


class Pause:
    def __init__(self) -> None:
        self._stopped: dict[int, Usage] = {}  # By pid, each after its parent.
        self._stopped_twice: set[int] = set()
        self._began: float | None = None

    @property
    def is_on(self) -> bool:
        return self._began is not None

    @property
    def is_overdue(self) -> bool:
        return self._began is not None and time.monotonic() > self._began + _PATIENCE

    def holds_first_process(self, tag: int) -> bool:
        return any(usage.tag == tag and usage.parent == 0 for usage in self._stopped.values())

    def extend(self, usages: Mapping[int, Usage]) -> None:
        """Stop the processes that can be stopped by now. Call it at each sample."""

        def is_in(states: bytes, pid: int) -> bool:
            return pid not in usages or proc.state(usages[pid].living) in states

        self._began = self._began or time.monotonic()
        deadline = time.monotonic() + _TIME_TO_STOP
        left = [pid for pid in usages if not is_in(_STOPPED + b"ZX", pid)]
        while left:
            ready = {
                pid for pid in left if self.is_overdue or is_in(_CANNOT_WAIT, usages[pid].parent)
            }
            for pid in sorted(ready):
                if pid in self._stopped:
                    self._stopped_twice.add(pid)
                self._stopped[pid] = usages[pid]
                processes.send(pid, signal.SIGSTOP)
            left = [pid for pid in left if pid not in ready]
            if left and not ready:
                if time.monotonic() > deadline:
                    return
                time.sleep(0.0001)

    def end(self, suspended: Container[int]) -> None:
        """The groups of the `suspended` tags are left for their clients to continue."""
        while self._stopped:
            pid, usage = self._stopped.popitem()
            with contextlib.suppress(OSError, IndexError):  # It has ended.
                if usage.tag not in suspended or not processes.is_in_first_group(pid):
                    self._continue(pid, usage)
        self._began = None
        self._stopped_twice.clear()

    def _continue(self, pid: int, usage: Usage) -> None:
        """SIGCONT discards a stop signal that came meanwhile, as from Ctrl-Z, so send it again."""
        is_taken = proc.state(usage.living) in _STOPPED and pid not in self._stopped_twice
        pending = proc.signals(pid, b"ShdPnd") & _STOPS
        processes.send(pid, signal.SIGCONT)
        for number in pending if is_taken else pending - {signal.SIGSTOP}:  # That may be our own.
            processes.send(pid, number)
