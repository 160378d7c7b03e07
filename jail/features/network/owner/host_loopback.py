"""The ports at which a jail's `localhost` leads to the host's: those that are named."""

from jail.features.network.owner.setup import Setup
from jail.linux import listeners
from jail.policy.hosts import ANY_PORT, Destination, Pattern, address_of


class HostLoopback:
    def __init__(self, setup: Setup) -> None:
        profile = setup.profile
        # Where both `localhost` and its address are named, the one with more to apply goes first.
        named = [host for table in profile.requests for host in table.hosts]
        named += (
            str(pattern) for secret in setup.secrets if not secret.login for pattern in secret.hosts
        )
        logins = {pattern for secret in setup.secrets for pattern in secret.hosts}
        patterns = list(map(Pattern.parse, named))
        patterns += sorted(setup.rules.allow, key=lambda pattern: pattern not in logins)
        patterns += (Pattern(*each) for each in setup.decisions.stored_at_launch)
        self._patterns = [
            p for p in patterns if p.host == "localhost" or _is_loopback_address(p.host)
        ]
        self.ports = {port for pattern in self._patterns for port in pattern.ports}
        self._is_learning = setup.decisions.is_learning
        if self._is_learning:
            self.ports.add(ANY_PORT)

    def destination(self, address: str, port: int) -> Destination | None:
        """What the jail's own `address` stands for at this port."""
        hosts = (address, "localhost") if address in ("127.0.0.1", "::1") else (address,)
        named = (p.host for p in self._patterns if {port, ANY_PORT} & set(p.ports))
        host = next((host for host in named if host in hosts), None)
        # `jail learn` suggests a server of the host's, so the connector must see and refuse it.
        if not host and self._is_learning and "localhost" in hosts:
            host = address if listeners.serves_localhost(port) else None
        return Destination(host, port) if host else None


def _is_loopback_address(host: str) -> bool:
    address = address_of(host)
    return address is not None and address.is_loopback
