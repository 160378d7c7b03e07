"""Plans, kept for as long as everything that they were made from is unchanged."""

import contextlib
import os

from jail import places
from jail.errors import SetupError
from jail.plan import untrusted
from jail.plan.host import Host
from jail.plan.plan import Plan, plan
from jail.plan.rules import ancestors
from jail.policy.options import Hooks, Request
from jail.text import printable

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
    """The current plan, with its directories in place and its writable trees on record."""
    with contextlib.suppress(OSError):  # Then the audit log fails too, and says so.
        if not os.path.isdir(state := places.state_dir()):
            os.makedirs(state, 0o700)  # Before planning: only what exists can be hidden.
    made = current(request, afresh=afresh)
    for directory in made.create:
        os.makedirs(directory, exist_ok=True)
        if account := made.spec.account:
            os.chown(directory, *account[:2], follow_symlinks=False)
    if made.create:
        made = current(request, afresh=True)
    try:
        untrusted.add(_writable_trees(made))
    except OSError as error:
        raise SetupError(
            f"cannot record what this jail can write, beside the audit log in {printable(state)}: "
            f"{error.strerror}"
        ) from error
    return made


def _writable_trees(made: Plan) -> list[str]:
    """A staged workspace counts, since `apply` brings what the jail wrote into it."""
    paths = {rule.origin for rule in made.rules.values() if rule.access == "write" and rule.origin}
    return [path for path in paths if paths.isdisjoint(ancestors(path))]
