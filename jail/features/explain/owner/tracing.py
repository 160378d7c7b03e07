"""The owner's side of `--explain`: the file that the tracer writes, read for each command."""

import os
import weakref

from jail.linux import calls
from jail.owner.outcome import Ending
from jail.plan.plan import Plan
from jail.protocol import trace


class Trace:
    def __init__(self) -> None:
        self.fd = calls.memfd_create("jail-trace")
        weakref.finalize(self, os.close, self.fd)

    def mark(self) -> int:
        return os.fstat(self.fd).st_size

    def explained(self, plan: Plan, ending: Ending, mark: int) -> Ending:
        """`ending` with the file calls that were refused since `mark`."""
        from jail.features.explain.owner import files

        denials, is_complete = files.refused(plan, trace.read(self.fd, mark))
        warnings = list(ending.warnings)
        if trace.is_full(self.fd):
            warnings.append(
                "this jail's trace is full, so --explain misses refusals; open a new one"
            )
        elif not is_complete:
            warnings.append("too many file calls failed, so --explain lists only the last refusals")
        return ending._replace(denials=[*ending.denials, *denials], warnings=warnings)
