"""A session's side of its proxy: starting it, and remembering what it refused."""

import collections
import dataclasses
import itertools
import socket
from collections.abc import Callable

from jail.network.proxy import Proxy
from jail.plan import network
from jail.plan.plan import Plan
from jail.plan.spec import Spec
from jail.policy.options import Hooks
from jail.result import Denial


class Egress:
    def __init__(self, plan: Plan, hooks: Hooks, obtain: Callable[[str, int], list[int]]) -> None:
        self._hooks, self._count = hooks, itertools.count(1)
        self._refusals: collections.deque[tuple[int, Denial]] = collections.deque(maxlen=1000)
        self.proxy = Proxy(
            dataclasses.replace(plan.profile, credentials=plan.network.credentials),
            bundle=plan.network.bundle,
            direct=hooks.direct,
            ask=hooks.ask,
            inside=lambda family: socket.socket(fileno=obtain("socket", int(family))[0]),
            own_port=plan.network.proxy_port,
            refuse=self._refuse,
            record=lambda action, destination, outcome: None,
        )

    def trusting(self, spec: Spec) -> Spec:
        """`spec`, with this jail's own authority among those that it trusts."""
        steps = (
            s._replace(source=self.proxy.bundle) if s.target == network.BUNDLE else s
            for s in spec.steps
        )
        return spec._replace(steps=tuple(steps))

    def _refuse(self, denial: Denial) -> None:
        self._refusals.append((next(self._count), denial))
        if self._hooks.on_refusal:
            self._hooks.on_refusal(denial)

    def mark(self) -> int:
        return next(self._count)

    def refused_since(self, mark: int) -> list[Denial]:
        return list(dict.fromkeys(denial for at, denial in self._refusals.copy() if at > mark))
