"""`jail why`."""

from typing import Any

import click

from jail.cli import console, options
from jail.owner import planner
from jail.plan import explain
from jail.policy import schema, values
from jail.policy.profile import Profile


@click.command()
@options.jail_options()
@click.argument("action", type=click.Choice(["read", "write", "exec", "connect"]))
@click.argument("target")
def why(action: str, target: str, **given: Any) -> int:
    """Print the rule that decides an action. Exits 0 if it is allowed and 1 if it is denied."""
    plan = planner.current(options.request(given))
    target = schema.checked(values.path, target, "target")
    if action == "connect":
        verdict = _connection(plan.profile, target)
    elif action == "exec":
        verdict = explain.execution(plan, target)
    else:
        verdict = explain.file_access(plan, action, target)
    word = "allowed" if verdict.allowed else "denied"
    console.show(f"{word}: {action} {verdict.target}: {verdict.rule}")
    if verdict.hint:
        console.show(f"  {verdict.hint}")
    return 0 if verdict.allowed else 1


def _connection(profile: Profile, target: str) -> explain.Verdict:
    """The proxy's own two decisions. As there, a name is looked up only if it is allowed."""
    from jail.network.connector import Refused, allowed_addresses, resolve
    from jail.policy.hosts import Destination, Rules

    scheme, _, rest = target.rpartition("://")
    port = 80 if scheme.lower() == "http" else 443
    wanted = schema.checked(lambda t: Destination.parse(t, port), rest.partition("/")[0], "target")
    if wanted.host in ("127.0.0.1", "localhost") and wanted.port in profile.ports:
        return explain.Verdict(True, str(wanted), f"network.ports has {wanted.port}")
    rules = Rules(profile.reachable, profile.deny_hosts)
    decision = rules.by_name(wanted)
    try:
        if decision.allowed:
            allowed_addresses(rules, wanted, resolve(wanted))
    except Refused as refusal:
        return explain.Verdict(False, str(wanted), refusal.denial.rule, refusal.denial.hint)
    except OSError:
        return explain.Verdict(True, str(wanted), decision.rule, "but it does not resolve here")
    asked = ", unless a person approves it" * (decision.askable and profile.ask)
    return explain.Verdict(decision.allowed, str(wanted), decision.rule + asked, decision.hint)
