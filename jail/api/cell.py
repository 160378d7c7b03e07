"""`CellRecord`: code that an interpreter in the jail runs, recorded as a command is."""

import time

from jail.client import exchange, observing, pipes
from jail.client.link import Link
from jail.protocol.client import BeginCell, CellBegun, EndCell, Report
from jail.result import Result, Status


class CellRecord:
    """Made by `Jail.record_cell`."""

    def __init__(self, link: Link, code: str) -> None:
        self._link, self._began = link, time.monotonic()
        self._begun = link.ask(BeginCell(code), CellBegun)
        self._observation = observing.begin(link)

    def end(self, status: Status, exit_code: int, stdout: str, stderr: str) -> Result[str]:
        """Record how it ended. The Result has the hosts that were refused meanwhile."""
        out, err = (pipes.for_audit(text.encode(errors="replace")) for text in (stdout, stderr))
        duration = time.monotonic() - self._began
        request = EndCell(self._begun.id, self._begun.marks, status, exit_code, duration, out, err)
        try:
            report = self._link.ask(request, Report)
        except BaseException:
            self._observation.end_unreported("abandoned")
            raise
        self._observation.end(report)
        return exchange.result_of(report, stdout, stderr)
