"""Which names resolve in a jail, and the made-up address that stands for each."""

import ipaddress
from collections.abc import Callable

from jail.policy.hosts import Rules
from jail.reasons import Reason
from jail.result import Denial

_FIRST = ipaddress.IPv4Address("198.18.1.0")
MOST_NAMES = 65_000


class Names:
    """`may_be_allowed` says whether a connection to an unlisted name could get a yes."""

    def __init__(self, rules: Rules, may_be_allowed: Callable[[str], bool]) -> None:
        self._rules, self._may_be_allowed = rules, may_be_allowed
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def address_of(self, name: str) -> str | Denial:
        """Nothing is asked or looked up here. That waits for the connection, which has a port."""
        decision = self._rules.of_lookup(name)
        if not (decision.allowed or (decision.askable and self._may_be_allowed(name))):
            reason = Reason.NOT_GRANTED if decision.askable else Reason.DENIED
            return Denial("network", name, decision.rule, decision.hint, reason, decision.fix)
        if name not in self._addresses:
            if len(self._addresses) == MOST_NAMES:
                rule = f"a jail may look up {MOST_NAMES} names"
                return Denial("limit", "names", rule, "use a new jail", Reason.LIMIT)
            address = str(_FIRST + len(self._addresses))
            self._names[address], self._addresses[name] = name, address
        return self._addresses[name]

    def host_at(self, address: str) -> str:
        return self._names.get(address, address)
