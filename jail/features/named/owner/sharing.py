"""Starting a named jail and connecting to it, or with `exist_ok` to the one that is running."""

import contextlib

from jail.errors import AlreadyRunningError, NotRunningError, SetupError
from jail.features.audit.storage import alerts
from jail.features.named import grants
from jail.features.named.client.remote import RemoteLink
from jail.features.named.messages import CompareGrants
from jail.features.named.owner import starting
from jail.features.named.storage import names
from jail.policy.options import Request
from jail.protocol.client import Describe, Description, Value

_ATTEMPTS = 8


def start(
    asked: Request, idle: float | None, exist_ok: bool
) -> tuple[RemoteLink, list[str] | None]:
    """Returns the link, and the plan's warnings. They are None if the jail was running already."""
    name = names.checked(asked.hooks.name)
    starting.refuse_functions(asked)
    if not exist_ok:
        return _start(name, asked, idle)
    for _ in range(_ATTEMPTS):  # Other callers start and stop jails of this name meanwhile.
        with contextlib.suppress(NotRunningError):
            return _join(name, asked), None
        with contextlib.suppress(AlreadyRunningError, NotRunningError):
            return _start(name, asked, idle)
    raise SetupError(f"the jail {name} keeps ending as soon as it has started")


def _start(name: str, asked: Request, idle: float | None) -> tuple[RemoteLink, list[str]]:
    ready = starting.start(asked, idle)
    with contextlib.ExitStack() as undo:
        undo.callback((link := RemoteLink(name, alerts.to_logger)).close)
        if link.ask(Describe(), Description).id != ready.id:  # Its successor may have any grants.
            raise NotRunningError(f"the jail {name} was stopped as soon as it had started")
        undo.pop_all()
    return link, ready.warnings


def _join(name: str, asked: Request) -> RemoteLink:
    """It asks on the connection that it returns, so the answer is about that very jail."""
    with contextlib.ExitStack() as undo:
        undo.callback((link := RemoteLink(name, alerts.to_logger)).close)
        wanted = grants.summary(asked)
        differing = link.ask(CompareGrants((wanted.asked, wanted.taken)), Value).value
        if asked.hooks.resume not in (None, "last", link.ask(Describe(), Description).stage):
            differing.append("resume")
        if differing:
            raise AlreadyRunningError(
                f"a jail named {name} is already running with other grants: it differs in "
                f"{', '.join(differing)}\nuse another name, or end it with `jail stop {name}`"
            )
        undo.pop_all()
    return link
