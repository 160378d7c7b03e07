"""Which rule of a plan decides a connection or a request."""

import re

from jail.errors import ProfileError
from jail.features.network import storage as answers
from jail.features.network.owner import connector
from jail.features.network.plan import egress
from jail.features.network.request_rules import RequestRules, Table, readings
from jail.plan.plan import Plan
from jail.policy import schema
from jail.policy.hosts import Decision, Destination, Pattern, Rules
from jail.reasons import Reason
from jail.result import Verdict


def connection(plan: Plan, target: str) -> Verdict:
    """The proxy's own two decisions. As there, a name is looked up only if it is allowed."""
    profile = plan.profile
    scheme, _, rest = target.rpartition("://")
    port = 80 if scheme.lower() in ("http", "ws") else 443
    wanted = schema.checked(lambda t: Destination.parse(t, port), rest.partition("/")[0], "target")
    if wanted.host in ("127.0.0.1", "localhost") and wanted.port in profile.ports:
        return Verdict(True, str(wanted), f"network.ports has {wanted.port}")
    rules = Rules(profile.reachable, profile.deny_hosts)
    wanted = _as_named(plan, rules, wanted)
    decision = rules.by_name(wanted)
    if decision.askable and wanted in answers.in_force(plan):
        rules.allow.append(Pattern(*wanted))
        undo = f"take that back with `jail grants remove {wanted}`"
        decision = Decision(True, 'you answered "always for this workspace"', undo)
    if not decision.allowed:
        unless = ", unless a person approves it" if decision.askable and profile.ask else ""
        if decision.askable and wanted.is_loopback:
            unless = ", so it is the jail's own port"
        reason = Reason.NOT_GRANTED if decision.askable else Reason.DENIED
        rule = decision.rule + unless
        return Verdict(False, str(wanted), rule, decision.hint, reason, decision.fix)
    try:
        addresses = connector.allowed_addresses(rules, wanted, connector.resolve(wanted))
        connector.refuse_second_name(RequestRules(profile), wanted, addresses)
    except connector.Refused as refusal:
        denial = refusal.denial
        return Verdict(False, str(wanted), denial.rule, denial.hint, denial.reason, denial.fix)
    except OSError:
        return Verdict(True, str(wanted), decision.rule, "but it does not resolve here")
    if _table(plan, wanted):
        return Verdict(
            True, str(wanted), decision.rule, "but only for some requests; see `jail why request`"
        )
    return Verdict(True, str(wanted), decision.rule, decision.hint)


def _as_named(plan: Plan, rules: Rules, wanted: Destination) -> Destination:
    """The gateway takes `localhost` and its address for each other, whichever of them is named."""
    others = {"localhost": ("127.0.0.1", "::1"), "127.0.0.1": ("localhost",), "::1": ("localhost",)}
    for host in (wanted.host, *others.get(wanted.host, ())):
        if rules.names_loopback(each := wanted._replace(host=host)):
            return each
        if each in answers.in_force(plan):
            return each
    return wanted


def _table(plan: Plan, destination: Destination) -> Table | None:
    rules = RequestRules(plan.profile, egress.of(plan).git_hosts)
    if not Rules(plan.profile.reachable, ()).by_name(destination).allowed:
        rules.downloads_only = {to for to, a in answers.in_force(plan).items() if a.downloads_only}
    return rules.table_for(destination)


def request(plan: Plan, target: str) -> Verdict:
    """`target` is a method and a URL."""
    if not (given := re.fullmatch(r"([A-Za-z-]+) +((?:(?:http|ws)s?://)?[^/\s]+)(/\S*)?", target)):
        raise ProfileError('target: give a method and a URL, as in "GET https://example.com/a"')
    method, path = given[1].upper(), given[3] or "/"
    verdict = connection(plan, given[2])
    shown = f"{verdict.target} {method} {path}"
    if not verdict.allowed or not (table := _table(plan, Destination.parse(verdict.target))):
        return verdict._replace(target=shown)
    outcome, rule = table.decide(*readings(method, path, ()))
    if outcome == "allow":
        return Verdict(True, shown, rule)
    unless = ", so a person must approve it" if outcome == "ask" else ""
    return Verdict(
        False, shown, rule + unless, "change that under [[network.requests]]", Reason.DENIED
    )
