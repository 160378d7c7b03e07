"""Hints about connections. No name is looked up, and no connection is made."""

from collections.abc import Sequence

from jail.features.explain.owner.complaints import Address
from jail.features.network.plan import egress
from jail.features.network.plan.logins import Registries
from jail.linux import listeners
from jail.plan.plan import Plan
from jail.policy.hosts import Destination, Rules, address_of, normalise
from jail.result import Hint


def port(plan: Plan, number: int) -> Hint | None:
    published = (own for _, own in plan.profile.published_ports)
    if not 0 < number < 65536 or number in (*plan.spec.listen, *published):
        return None
    if not listeners.serves_localhost(number):
        return None
    logins = (plan.facts.get(Registries) or Registries()).logins
    servers = (Destination(login.host, login.port) for login in logins)
    registry = next((s for s in servers if s.is_loopback and s.port == number), None)
    fix = ("--allow-host", str(registry)) if registry else ("--allow-port", str(number))
    if not registry and plan.profile.has_rules_on_loopback(number):
        fix = "--allow-host", f"localhost:{number}"
    cause = "a server listens there on the host, but the jail has a loopback of its own"
    advice = f"if the command may use that server, add {' '.join(fix)}"
    return Hint("port", f"localhost:{number}", cause, advice, fix)


def host(plan: Plan, address: Address, unresolved: Sequence[str]) -> Hint | None:
    """For a name that the jail's name server has refused, or an address with no route."""
    try:
        name = normalise(address.host) if address.host else ""
    except ValueError:
        name = ""
    if not address_of(name) and name not in unresolved:
        name = unresolved[-1] if unresolved else ""
    if not name or not 0 < (number := address.port or 443) < 65536:
        return None
    if (wanted := Destination(name, number)).is_loopback:
        return None
    rules = Rules(plan.profile.reachable, plan.profile.deny_hosts)
    decision = rules.by_name(wanted)
    if decision.fix and address.port is None:
        decision = rules.of_lookup(name)
    if not decision.allowed:
        return Hint("host", str(wanted), decision.rule, decision.hint, decision.fix)
    if name in unresolved and egress.of(plan).proxy_port:
        advice = "the program must use the proxy in $HTTPS_PROXY; see `jail doctor`"
        return Hint("direct", str(wanted), "it is allowed, but the jail has no gateway", advice)
    return None
