"""Plans, kept for as long as everything that they were made from is unchanged."""

import contextlib
import os

from jail import places
from jail.plan.host import Host
from jail.plan.plan import Plan, plan
from jail.policy.options import Hooks, Request

_MOST = 32
_plans: dict[Request, Plan] = {}


def current(request: Request, *, afresh: bool = False) -> Plan:
    request = request._replace(hooks=Hooks())
    known = _plans.get(request)
    if known and not afresh and known.host.unchanged():
        return known
    if len(_plans) >= _MOST:
        _plans.clear()
    _plans[request] = made = plan(request, Host())
    return made


def prepared(request: Request, *, afresh: bool = False) -> Plan:
    """The current plan, with the directories that it asks for in place."""
    with contextlib.suppress(OSError):  # Then the audit log fails too, and says so.
        if not os.path.isdir(state := places.state_dir()):
            os.makedirs(state, 0o700)  # Before planning: only what exists can be hidden.
    made = current(request, afresh=afresh)
    for directory in made.create:
        os.makedirs(directory, exist_ok=True)
        if account := made.spec.account:
            os.chown(directory, *account[:2], follow_symlinks=False)
    return current(request, afresh=True) if made.create else made
