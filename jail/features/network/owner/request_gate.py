"""Holding each request to a host with rules until those, or a person, let it through."""

import re
from collections.abc import Callable
from typing import NamedTuple

import h11

from jail.features.network import request_rules
from jail.features.network.owner import fields, method_field
from jail.features.network.owner.callbacks import Callbacks
from jail.features.network.owner.confirmations import Confirmations
from jail.features.network.owner.connector import Refused
from jail.features.network.request_rules import RequestRules, Ruling
from jail.policy.hosts import Destination

_PUSH = b"/git-receive-pack"
_LONGEST_SHOWN = 200
_LFS_OBJECT = re.compile(r"/[0-9a-f]{64}(/\d+)?$")
_OTHER_METHODS = ("GET", "PUT", "PATCH", "DELETE")


class Passage(NamedTuple):
    """How a request goes on."""

    is_ruled: bool = False
    has_waited: bool = False  # For a person, so the server may have hung up.
    screen: Callable[[bytes], None] | None = None  # It sees each piece of the body first.


class RequestGate:
    def __init__(
        self, rules: RequestRules, confirmations: Confirmations, callbacks: Callbacks
    ) -> None:
        self.rules, self._confirmations, self._callbacks = rules, confirmations, callbacks

    async def admit(self, to: Destination, request: h11.Request, target: bytes) -> Passage:
        """Raises Refused."""
        if (table := self.rules.table_for(to)) is None:
            return Passage()
        headers = [(name.decode(), value.decode("latin-1")) for name, value in request.headers]
        methods, paths = request_rules.readings(request.method.decode(), target.decode(), headers)
        ruling, path = table.decide(methods, paths), target.partition(b"?")[0]
        what = f"{'/'.join(dict.fromkeys(methods))[:40]} {_shortened(path.decode())}"
        is_asked = ruling.outcome == "ask" and not (all(paths) and _is_gits_probe(request, what))
        if is_asked:
            await self._ask(to, what, target[len(path) :].decode(), ruling)
        elif ruling.outcome == "deny":
            raise _refusal(to, what, ruling.rule, "change that under [[network.requests]]")
        may_hide_another = table.decide(_OTHER_METHODS, paths).outcome != "allow"
        if "POST" in methods and may_hide_another and method_field.may_be_in(request):
            return Passage(True, is_asked, method_field.Screen(request, f"{to} {what}").check)
        return Passage(True, is_asked)

    async def _ask(self, to: Destination, what: str, query: str, ruling: Ruling) -> None:
        if what.startswith("POST /") and what.endswith(_PUSH.decode()):
            question = f"allow a git push to {to}{what[5 : -len(_PUSH)]}?"
        else:
            question = f"allow {_LFS_OBJECT.sub('/*', what)}{_shortened(query)} to {to}?"
        is_approved = await self._confirmations.is_approved(question)
        outcome = "approved" if is_approved else "declined"
        await self._callbacks.record("approval", f"{to} {what}", outcome)
        if not is_approved:
            hint = "answer yes on a terminal, or allow it under [[network.requests]]"
            raise _refusal(to, what, f"{ruling.rule}, and nobody said yes", hint)


def _shortened(path: str) -> str:
    half = _LONGEST_SHOWN // 2
    return path if len(path) <= _LONGEST_SHOWN else f"{path[:half]} [cut] {path[-half:]}"


def _refusal(to: Destination, what: str, rule: str, hint: str) -> Refused:
    return Refused(f"{to} {what}", rule, hint)


def _is_gits_probe(request: h11.Request, what: str) -> bool:
    """Before a large push git sends four bytes, too few for a command. One question is enough."""
    is_short = fields.values(request, b"content-length") == [b"4"]
    is_push = re.fullmatch(r"POST (/\w[\w.~-]*)+/git-receive-pack", what) is not None
    return is_short and is_push and not fields.is_framed_twice(request)
