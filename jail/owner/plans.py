"""Plans, kept for as long as everything that they were made from is unchanged."""

import contextlib
import os
import stat
from typing import NamedTuple

from jail import places
from jail.errors import SetupError
from jail.linux import atomic
from jail.plan import own_code, programs, secrets, untrusted
from jail.plan.hard_links import HardLinks
from jail.plan.host import Host
from jail.plan.phases import plan
from jail.plan.plan import Plan
from jail.plan.rules import Access
from jail.policy.options import Hooks, Request
from jail.text import printable


class Prepared(NamedTuple):
    """A plan, with what every jail that is built from it would otherwise work out again."""

    plan: Plan
    packed_spec: bytes
    writable: list[str]  # With a staged workspace, as `apply` brings the jail's files into it.
    hard_links: HardLinks


_MOST = 32
_plans: dict[Request, Prepared] = {}


def still_holds(known: Prepared) -> bool:
    host = known.plan.host
    return host.unchanged() and all(check() for check in host.launch_checks)


def _planned(request: Request, afresh: bool) -> Prepared:
    request = request._replace(hooks=Hooks(), cwd=None)
    known = _plans.get(request)
    if known and not afresh and still_holds(known):
        return known
    if len(_plans) >= _MOST:
        _plans.clear()
    made = plan(request, Host())
    # `files.mounts` can give a path several rules, of which the widest counts.
    widest_last = sorted(made.rules.values(), key=lambda r: (r.visible, r.access == Access.WRITE))
    by_origin = {rule.origin: rule for rule in widest_last if rule.origin}
    made = made._replace(warnings=(*made.warnings, *own_code.warnings(made, by_origin)))
    writable = untrusted.outermost(p for p, r in by_origin.items() if r.access == Access.WRITE)
    known = Prepared(made, made.spec.packed(), writable, HardLinks(made, by_origin))
    _plans[request] = known
    return known


def _with_hard_links(known: Prepared) -> Plan:
    if found := known.hard_links.warnings():
        return known.plan._replace(warnings=(*known.plan.warnings, *found))
    return known.plan


def current(request: Request, *, afresh: bool = False) -> Plan:
    return _with_hard_links(_planned(request, afresh))


def prepared(request: Request, *, afresh: bool = False) -> Prepared:
    """The current plan, with its directories in place and its writable trees on record."""
    make_state_dir()  # Before planning: only what exists can be hidden.
    known = _planned(request, afresh)
    for directory in known.plan.create:
        os.makedirs(directory, exist_ok=True)
        if account := known.plan.spec.account:
            os.chown(directory, *account[:2], follow_symlinks=False)
    if known.plan.create:
        known = _planned(request, True)
    _record(known)
    return known._replace(plan=_with_hard_links(known))


def make_state_dir() -> None:
    if not os.path.isdir(state := places.state_dir()):
        secrets.refuse_planted_state(programs.outside_a_plan())
        with contextlib.suppress(OSError):  # Then the audit log fails too, and says so.
            os.makedirs(state, 0o700)


def _record(known: Prepared) -> None:
    host = known.plan.host
    # First, or another launch could find a tree on record as once writable, without its notes.
    for note in known.plan.notes:
        if not os.path.lexists(note):
            with contextlib.suppress(OSError):  # A later jail is then granted less.
                atomic.write(note, b"")
    try:
        if known.writable:
            # The plan has accepted these, and the jail has them read-only.
            for source in secrets.named_sources(host, known.plan.profile):
                untrusted.approve(host, source)
        # A command can connect to a granted socket, but can neither fill nor replace it.
        untrusted.add(p for p in known.writable if not stat.S_ISSOCK(host.resolve(p).mode))
    except OSError as error:
        raise SetupError(
            "cannot record what this jail can write, beside the audit log in "
            f"{printable(host.state_dir)}: {error.strerror}"
        ) from error
