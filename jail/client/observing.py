"""The hook through which `jail.otel` sees each command and cell that this process starts."""

import contextlib
from collections.abc import Callable, Sequence

from jail.client.link import Command, Link
from jail.protocol.client import Report, Run


class Observation:
    """Of one command or cell. Only the first call counts. This one observes nothing."""

    is_given_up = False  # The caller has closed it, so being killed is no failure.

    def end(self, report: Report) -> None:
        pass

    def end_unreported(self, outcome: str) -> None:
        """`outcome` is not_started, abandoned or detached."""

    def finish(self, command: Command, stdout: bytes, stderr: bytes) -> Report:
        """As `command.finish`."""
        try:
            report = command.finish(stdout, stderr)
        except Exception:  # As for a `cwd` that is missing.
            self.end_unreported("not_started")
            raise
        self.end(report)
        return report


observer: Callable[[Link, Run | None], Observation] | None = None  # A cell has no Run.


def begin(link: Link, run: Run | None = None) -> Observation:
    return observer(link, run) if observer else Observation()


def start(
    link: Link, run: Run, stdio: Sequence[int], stack: contextlib.ExitStack
) -> tuple[Command, Observation]:
    """As `link.start`. Closing `stack` closes the command, and abandons it if it is unfinished."""
    observation = begin(link, run)
    stack.callback(observation.end_unreported, "abandoned")
    try:
        command = stack.enter_context(link.start(run, stdio))
    except BaseException:
        observation.end_unreported("not_started")
        raise
    return command, observation
