"""Hints about connections. No name is looked up, and no connection is made."""

import contextlib
import ipaddress
import sys

from jail.features.explain.owner.complaints import Address
from jail.features.network.plan import egress
from jail.plan.plan import Plan
from jail.policy.hosts import Destination, Rules, normalise
from jail.result import Hint

_NO_ROUTE = "the jail has no network or name service but jail's proxy"
_USE_THE_PROXY = "the program must use the proxy in $HTTPS_PROXY"
_LISTENING = "0A"
_REACHED_BY_A_PORT_GRANT = ("127.0.0.1", "::1", "0.0.0.0", "::")


def port(plan: Plan, number: int) -> Hint | None:
    published = (own for _, own in plan.profile.published_ports)
    if not 0 < number < 65536 or number in (*plan.spec.listen, *published):
        return None
    if not _host_listens_on(number):
        return None
    cause = "a server listens there on the host, but the jail has a loopback of its own"
    advice = f"if the command may use that server, add --allow-port {number}"
    return Hint("port", f"localhost:{number}", cause, advice, ("--allow-port", str(number)))


def _host_listens_on(number: int) -> bool:
    """On an address that --allow-port reaches, by the kernel's tables of sockets."""
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/net/{table}") as rows:
            for _, local, _, state, *_ in map(str.split, rows):
                words, _, port = local.partition(":")
                if state == _LISTENING and int(port, 16) == number:
                    parts = (int(words[at : at + 8], 16) for at in range(0, len(words), 8))
                    packed = b"".join(part.to_bytes(4, sys.byteorder) for part in parts)
                    if normalise(str(ipaddress.ip_address(packed))) in _REACHED_BY_A_PORT_GRANT:
                        return True
    return False


def host(plan: Plan, address: Address) -> Hint | None:
    if address.host is None:
        if egress.of(plan).proxy_port:
            return Hint("direct", "the network", _NO_ROUTE, f"no option helps: {_USE_THE_PROXY}")
        advice = f"name each host with --allow-host HOST, or use --ask; {_USE_THE_PROXY}"
        return Hint("host", "the network", _NO_ROUTE, advice)
    try:
        wanted = Destination(normalise(address.host), address.port)
    except ValueError:
        return None
    if wanted.is_loopback or not 0 < wanted.port < 65536:
        return None
    decision = Rules(plan.profile.reachable, plan.profile.deny_hosts).by_name(wanted)
    if decision.allowed:
        cause = f"it is allowed, but {_NO_ROUTE}"
        return Hint("direct", str(wanted), cause, f"no option helps: {_USE_THE_PROXY}")
    if egress.of(plan).proxy_port:  # It has refused nothing, so the program never asked it.
        return Hint("direct", str(wanted), _NO_ROUTE, f"{_USE_THE_PROXY}; then {decision.hint}")
    advice = f"{decision.hint}; {_USE_THE_PROXY}"
    return Hint("host", str(wanted), decision.rule, advice, decision.fix)
