"""The owner's side of `--explain`: the file that the tracer writes, read for each command."""

import os
import weakref

from jail.features.explain.owner import files
from jail.linux import calls
from jail.owner.launcher import Launcher
from jail.owner.part import Finished, Opening, Part
from jail.protocol import trace


class Trace(Part):
    def __init__(self, opening: Opening) -> None:
        self._plan, given = opening.plan, opening.asked.hooks.observations
        self._is_ours = given is None  # `jail learn` brings a file, and reads it itself.
        self._fd = calls.memfd_create("jail-trace") if given is None else os.dup(given)
        self.descriptors = [self._fd]
        weakref.finalize(self, os.close, self._fd)  # A review may follow the jail's end.

    def start(self, launcher: Launcher) -> None:
        self._plan = self._plan.as_opened(launcher.supplied)

    def mark(self) -> int:
        return os.fstat(self._fd).st_size

    def review(self, finished: Finished, mark: int) -> None:
        ending = finished.ending
        # Without a CPU time it is a cell, or it never ran to its end.
        if not self._is_ours or ending.cpu_time is None:
            return
        denials, is_complete = files.refused(self._plan, trace.read(self._fd, mark))
        warnings = list(ending.warnings)
        if trace.is_full(self._fd):
            warnings.append(
                "this jail's trace is full, so --explain misses refusals; open a new one"
            )
        elif not is_complete:
            warnings.append("too many file calls failed, so --explain lists only the last refusals")
        finished.ending = ending._replace(denials=[*ending.denials, *denials], warnings=warnings)
