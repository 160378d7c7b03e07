"""`jail learn`."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import click

from jail.cli import execution
from jail.linux.calls import memfd_create
from jail.owner import plans
from jail.policy import calls, schema
from jail.policy.profile import Profile
from jail.protocol import trace
from jail.terminal import console, options
from jail.tools.learn import suggest


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _from_options(given: str, profile: Profile) -> dict[str, Any]:
    """What the options added, so that the printed profile can stand in for them."""
    base, added = schema.to_document(Profile.load(given)), dict[str, Any]()
    for key, value in schema.to_document(profile).items():
        if isinstance(value, tuple) and isinstance(base[key], tuple):
            added |= {key: extra} if (extra := [v for v in value if v not in base[key]]) else {}
        elif value != base.get(key) and key != "env.set":
            added[key] = value
    return added


@click.command(context_settings=options.TAKES_A_COMMAND)
@options.jail_options()
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def learn(command: tuple[str, ...], **given: Any) -> None:
    """Run COMMAND confined, then print a profile that adds what it was refused.

    Nothing is granted. The command's output goes to stderr. A command often stops at its first
    refusal, so run again with the printed profile until nothing is added.
    """
    request, call = options.request(given), calls.checked(command)
    name = given["profile"]
    parent = request.profile.sources[-1] if "/" in name or name.endswith(".toml") else name
    document: dict[str, Any] = {"extends": parent} | _from_options(name, request.profile)
    if kept := [entry for entry in given["env"] if "=" not in entry]:
        document["env.keep"] = kept
    # With `ask` there is a proxy to see hosts; with nobody to ask, it allows no new one.
    observed = request._replace(
        profile=dataclasses.replace(request.profile, ask=True), observe=True
    )
    with open(memfd_create("jail-learn"), "rb") as noted, _stdout_to_stderr():
        observed = observed._replace(hooks=request.hooks._replace(observations=noted.fileno()))
        result = execution.execute(
            observed, call, capture=False, capped=False, asks=request.profile.ask
        ).result()
        found = suggest.Suggestions(plans.current(observed))
        found.learn(trace.read(noted.fileno()), result.denials)
    for key, value in found.keys.items():
        document[key] = document.get(key, []) + value if isinstance(value, list) else value
    console.show("# The command chose these grants by trying them. Read each before you use it.")
    for entry in (entry for entry in given["env"] if "=" in entry):
        console.show(f"# Left out, as its value may be secret: --env {entry.partition('=')[0]}")
    for note in found.notes:
        console.show(f"# Refused, and not suggested: {note}")
    console.show_lines(schema.to_toml(document))
    outcome = "this profile adds what it was refused" if found.keys else "there is nothing to add"
    console.say(f"the command ended with {result.exit_code}; {outcome}")
