"""The hook through which `jail.otel` sees each command and cell that this process starts."""

from collections.abc import Callable, Sequence

from jail.client.link import Command, Link
from jail.protocol.client import Report, Run


class Observation:
    """Of one command or cell. Only the first call counts. This one observes nothing."""

    def end(self, report: Report) -> None:
        pass

    def end_unreported(self, outcome: str) -> None:
        """`outcome` is not_started, abandoned or detached."""


observer: Callable[[Link, Run | None], Observation] | None = None  # A cell has no Run.


def begin_cell(link: Link) -> Observation:
    return observer(link, None) if observer else Observation()


def start(link: Link, run: Run, stdio: Sequence[int]) -> Command:
    """As `link.start`."""
    if observer is None:
        return link.start(run, stdio)
    observation = observer(link, run)
    try:
        command = link.start(run, stdio)
    except BaseException:
        observation.end_unreported("not_started")
        raise
    if run.detach:  # This process may never learn how it ends.
        observation.end_unreported("detached")
        return command
    return _ObservedCommand(command, observation)


class _ObservedCommand(Command):
    def __init__(self, command: Command, observation: Observation) -> None:
        self._command, self._observation = command, observation
        self.channel = command.channel
        self._copy_state()

    def _copy_state(self) -> None:
        self.refused = self._command.refused
        if self._command.started:  # Threads race here, so neither flag is ever set back.
            self.started = True
        if self._command.ended:
            self.ended = True

    def receive(self) -> None:
        self._command.receive()
        self._copy_state()

    def check_deadline(self) -> float | None:
        seconds = self._command.check_deadline()
        self._copy_state()
        return seconds

    def send_signal(self, number: int) -> None:
        self._command.send_signal(number)

    def finish(self, stdout: bytes, stderr: bytes) -> Report:
        try:
            report = self._command.finish(stdout, stderr)
        except Exception:  # As for a `cwd` that is missing.
            self._observation.end_unreported("not_started")
            raise
        self._observation.end(report)
        return report

    def close(self) -> None:
        try:
            self._command.close()
        finally:
            self._observation.end_unreported("abandoned")
