"""What goes into a record, and which records raise an alert."""

import errno
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jail.errors import SetupError
from jail.features.audit.storage import alerts, lock, log
from jail.text import printable

MAX_TEXT = 4096
# How many of each, from one agent within log.WINDOW seconds, make a burst.
BURSTS = {"refusals": 10, "requests": 300}
_ALERTS_A_WINDOW = 30
_SHORTEST_SECRET = 4
_FREE_SPACE = "free space there, or move it with XDG_STATE_HOME (StateDirectory= in a unit)"
_FIXES: dict[int | None, str] = {
    errno.EDEADLK: "do not use a jail from a signal handler or a finalizer",
    errno.EMFILE: "raise the caller's `ulimit -n` (LimitNOFILE= in a unit)",
}


def clipped(text: str) -> str:
    half = MAX_TEXT // 2
    return text if len(text) <= MAX_TEXT else f"{text[:half]}[...]{text[-half:]}"


def redacted(text: str, variables: Iterable[tuple[str, str]]) -> str:
    """A granted variable may be a secret, and commands echo what they are given."""
    for name, value in variables:
        if len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, f"[${name}]")
    return clipped(text)


class Recorder:
    """`who` holds what every record repeats: agent_id, task_id, profile, profile_digest, jail."""

    def __init__(
        self,
        state_dir: str,
        who: Mapping[str, Any],
        say: Callable[[str], None] | None = None,
        callback: Callable[[alerts.Alert], object] | None = None,
        on_record: Callable[[dict[str, Any]], object] | None = None,
    ) -> None:
        self._on_record = on_record
        self._state_dir, self.who, self._say, self._callback = state_dir, who, say, callback
        self._common = log.fields(**who)
        self._alerted: set[tuple[str, ...]] = set()
        self._window = 0

    def _body(self, action: str, risk: str, outcome: str, target: str, **more: Any) -> str:
        own = log.fields(action=action, risk=risk, outcome=outcome, target=clipped(target), **more)
        return f"{own},{self._common}"

    def _append(self, *bodies: str) -> None:
        try:
            written = log.shared(self._state_dir).append(*bodies)
        except OSError as error:
            place = printable(log.directory(self._state_dir))
            why = error.strerror
            if not isinstance(error, lock.LockTimeout):
                why = f"{why}; {_FIXES.get(error.errno, _FREE_SPACE)}"
            raise SetupError(f"cannot write the audit log in {place}: {why}") from error
        if self._on_record:  # The log's lock is free again, so no other jail waits for this.
            import json  # Not at the top: every `jail run` would pay for it.

            for line in filter(None, written.split(b"\n")):
                with alerts.logging_failure("the on_record callback"):
                    self._on_record(json.loads(line))

    def write(self, action: str, risk: str, outcome: str, target: str, **more: Any) -> None:
        """Raises SetupError if the record cannot be written."""
        body = self._body(action, risk, outcome, target, **more)
        try:
            self._append(body)
        finally:
            if risk == "high":
                import json

                self._alert(json.loads(f"{{{body}}}"))
        if outcome == "refused":
            self._count("refusals")
        elif action in ("network", "request"):
            self._count("requests")

    def write_many(self, action: str, events: Iterable[tuple[str, str, str]], **more: Any) -> None:
        """Events are (risk, outcome, target). They go in batches, as there may be very many."""
        batch: list[str] = []
        for risk, outcome, target in events:
            if risk == "high":
                self.write(action, risk, outcome, target, rule="the host would execute it", **more)
            else:
                batch.append(self._body(action, risk, outcome, target, **more))
            if len(batch) == 100:
                self._append(*batch)
                batch = []
        if batch:
            self._append(*batch)

    def _count(self, what: str) -> None:
        try:
            count = log.shared(self._state_dir).count(f"{what} {self.who['agent_id']}")
        except OSError:  # The event itself is on record, and the next append will report this.
            return
        if count == BURSTS[what]:
            self.write("rate", "high", "burst", f"of {what}", rule=f"{count} within {log.WINDOW} s")

    def _alert(self, alert: alerts.Alert) -> None:
        """Send each alert once a minute, and only so many in all. The log has every event."""
        if (window := int(time.monotonic() // log.WINDOW)) != self._window:
            self._window, self._alerted = window, set()
        key = (alert["action"], alert["target"], alert.get("rule", ""))
        room = len(self._alerted) < _ALERTS_A_WINDOW or alert["action"] == "rate"
        if room and key not in self._alerted:
            self._alerted.add(key)
            alerts.send(alert, self._say, self._callback)
