"""Recording how a command or cell has ended, and reporting that to its client."""

import os

from jail import feature_table
from jail.owner import outcome
from jail.owner.part import Finished, Log, Part, as_in_force
from jail.plan.plan import Plan
from jail.policy import executed
from jail.protocol.client import Report


def new_id() -> str:
    """For a jail, a command or a cell."""
    return os.urandom(6).hex()


class Reporter:
    def __init__(
        self, log: Log, parts: list[Part], enforced: dict[str, str], warnings: list[str]
    ) -> None:
        """`warnings` may grow while the jail is open."""
        self.log, self._parts, self._enforced, self._warnings = log, parts, enforced, warnings

    @property
    def failure(self) -> str | None:
        """Why one of the parts has ended the jail."""
        return next(filter(None, (part.failure for part in self._parts)), None)

    def marks(self) -> list[int]:
        return [part.mark() for part in self._parts]

    def take_warnings(self) -> list[str]:
        """What the user has not been told yet."""
        taken, self._warnings[:] = self._warnings[:], ()
        return taken + [warning for part in self._parts for warning in part.take_warnings()]

    def review(self, finished: Finished, marks: list[int]) -> None:
        finished.warnings += self.take_warnings()
        for part, mark in zip(self._parts, marks, strict=True):
            part.review(finished, mark)

    def report(self, finished: Finished, plan: Plan, cwd: str, search: str | None) -> Report:
        """Call after `review`. `search` is the command's PATH."""
        self.log.result(finished)
        ending = finished.ending
        alerted = [f"the command changed {path}: {executed.WARNING}" for path in finished.changed]
        report = Report(
            status=ending.status,
            exit_code=ending.exit_code,
            aborted=ending.aborted,
            duration=finished.duration,
            cpu_time=ending.cpu_time,
            peak_memory=ending.peak_memory,
            denials=[denial._packed() for denial in (*ending.denials, *finished.refused)],
            warnings=[*finished.warnings, *ending.warnings, *alerted],
            enforced=dict(self._enforced),
            id=finished.id,
            stage=finished.stage,
            notes=outcome.notes(ending, finished.warnings),
            hints=tuple(hint._packed() for hint in ending.hints),
        )
        if report.exit_code or report.denials:
            stdout, stderr = finished.output  # A terminal, or `2>&1`, puts both into stdout.
            with_hints = feature_table.load(feature_table.HINTS)
            plan = as_in_force(plan, self._parts)
            report = with_hints(report, plan, cwd, search, stderr or stdout, finished.unresolved)
        return report
