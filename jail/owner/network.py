"""A session's side of its proxy: starting it, and remembering what it refused."""

import collections
import dataclasses
import itertools
import socket
from collections.abc import Callable

from jail.network.proxy import Proxy
from jail.owner.audit import Trail
from jail.plan.plan import Plan
from jail.policy.hosts import Destination
from jail.policy.options import Hooks
from jail.result import Denial


class Egress:
    def __init__(
        self, plan: Plan, hooks: Hooks, trail: Trail, obtain: Callable[[str, int], list[int]]
    ) -> None:
        self._trail, self._count = trail, itertools.count(1)
        self._refusals: collections.deque[tuple[int, Denial]] = collections.deque(maxlen=1000)
        self.proxy = Proxy(
            dataclasses.replace(plan.profile, credentials=plan.network.credentials),
            bundle=plan.network.bundle,
            direct=hooks.verifying,
            ask=hooks.ask,
            inside=lambda family: socket.socket(fileno=obtain("socket", int(family))[0]),
            own_port=plan.network.proxy_port,
            refuse=self._refuse,
            record=self._record,
        )

    def _refuse(self, denial: Denial) -> None:
        self._refusals.append((next(self._count), denial))
        self._trail.refused(denial)

    def _record(self, action: str, destination: Destination, detail: str) -> None:
        """Raises if it cannot be written, and then the connection is not made."""
        if action == "request":
            self._trail.write(action, "low", "sent", f"{destination} {detail}")
        else:
            self._trail.write(action, "medium", detail, str(destination))

    def mark(self) -> int:
        return next(self._count)

    def refused_since(self, mark: int) -> list[Denial]:
        return list(dict.fromkeys(denial for at, denial in self._refusals.copy() if at > mark))
