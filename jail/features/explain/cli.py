"""`jail why`."""

from typing import Any

import click

from jail.features.explain.owner.why import deciding_rule
from jail.owner import plans
from jail.policy import schema, values
from jail.terminal import console, options


@click.command()
@options.jail_options()
@click.argument("action", type=click.Choice(["read", "write", "exec", "connect", "request"]))
@click.argument("target")
def why(action: str, target: str, **given: Any) -> int:
    """Print the rule that decides an action. Exits 0 if it is allowed and 1 if it is denied.

    The target of `request` is a method and a URL, in one argument: 'GET https://example.com/a'.
    """
    plan = plans.current(options.request(given))
    verdict = deciding_rule(plan, action, schema.checked(values.path, target, "target"))
    word = "allowed" if verdict.allowed else "denied"
    console.show(f"{word}: {action} {verdict.target}: {verdict.rule}")
    if verdict.hint:
        console.show(f"  {verdict.hint}")
    return 0 if verdict.allowed else 1
