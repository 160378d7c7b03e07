"""Hints about connections. No name is looked up, and no port of the host is tried."""

from jail.features.explain.owner.complaints import Address
from jail.features.network.plan import egress
from jail.plan.plan import Plan
from jail.policy.hosts import Destination, Rules, normalise
from jail.result import Hint

_NO_ROUTE = "the jail has no network or name service but jail's proxy"
_USE_THE_PROXY = "the program must use the proxy in $HTTPS_PROXY"


def port(plan: Plan, number: int) -> Hint | None:
    published = (own for _, own in plan.profile.published_ports)
    if not 0 < number < 65536 or number in (*plan.spec.listen, *published):
        return None
    cause = "the jail has a loopback of its own"
    advice = f"if the server is the host's and the command may use it, add --allow-port {number}"
    return Hint("port", f"localhost:{number}", cause, advice, ("--allow-port", str(number)))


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
    advice = f"{decision.hint}; {_USE_THE_PROXY}"
    return Hint("host", str(wanted), decision.rule, advice, decision.fix)
