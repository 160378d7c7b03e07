"""Sending an alert to the logger, the journal and the `on_alert` callback."""

import _thread
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from jail.text import printable

Alert = dict[str, Any]
JOURNAL = "/run/systemd/journal/socket"


def message(alert: Alert) -> str:
    who = f" (agent {alert['agent_id']})" if alert.get("agent_id") else ""
    why = "; ".join(str(alert[key]) for key in ("rule", "hint") if alert.get(key))
    what = f"alert{who}: {alert['outcome']} {alert['target']}"
    return printable(f"{what}: {why}" if why else what)


def to_logger(text: str) -> None:
    """Unless the program has set logging up, that means stderr."""
    import logging

    logging.getLogger("jail").warning("jail: %s", text)


def to_journal(alert: Alert) -> None:
    if "JOURNAL_STREAM" not in os.environ:
        return
    import socket

    entry = {"MESSAGE": message(alert), "PRIORITY": 4, "SYSLOG_IDENTIFIER": "jail"}
    entry |= {f"JAIL_{k.upper()}": alert[k] for k in ("action", "agent_id", "task_id") if alert[k]}
    text = "".join(f"{name}={printable(str(value))}\n" for name, value in entry.items())
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journal:
        journal.sendto(text.encode(), socket.MSG_DONTWAIT, JOURNAL)


def send(
    alert: Alert, say: Callable[[str], None] | None, callback: Callable[[Alert], object] | None
) -> None:
    to_journal(alert)
    with logging_failure("printing an alert"):
        (say or to_logger)(message(alert))
    if callback:
        with logging_failure("the on_alert callback"):
            callback(alert)


@contextlib.contextmanager
def logging_failure(what: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        to_logger(printable(f"{what} failed: {error!r}"))
        # In the main thread, KeyboardInterrupt and SystemExit may come from a signal's handler.
        in_main_thread = _thread.get_native_id() == os.getpid()
        if in_main_thread and isinstance(error, KeyboardInterrupt | SystemExit):
            raise
