"""`jail learn`."""

import contextlib
import dataclasses
import os
import tomllib
from collections.abc import Iterator
from typing import Any

import click

from jail.cli import execution
from jail.errors import ProfileError
from jail.linux.calls import memfd_create
from jail.owner import plans
from jail.policy import calls, profile_files, schema
from jail.policy.profile import Profile
from jail.protocol import trace
from jail.terminal import console, options
from jail.tools.learn import suggest

_HEADER = "# The command chose these grants by trying them. Read each before you use it."


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _is_path(profile: str) -> bool:
    return "/" in profile or profile.endswith(".toml")


def _starting_from(given: str, profile: Profile) -> dict[str, Any]:
    """A profile that `learn` printed is carried on, so that only the last round's is needed."""
    if not _is_path(given):
        return {"extends": given}
    if os.path.samestat(os.stat(file := profile.sources[-1]), os.fstat(1)):
        raise ProfileError(
            f"{file} is also where the output goes, and `>` empties a file; use a new one each time"
        )
    text = profile_files.read_limited(file).decode("utf-8-sig")
    if not text.startswith(_HEADER):
        return {"extends": file}
    tables = tomllib.loads(text)
    tables.pop("version", None)
    parent = {"extends": tables.pop("extends")} if "extends" in tables else {}
    if parent and _is_path(parent["extends"]):  # The new file may be in another directory.
        parent["extends"] = profile.sources[-2]
    return parent | dict(schema.flatten(tables, file))


def _add(document: dict[str, Any], more: dict[str, Any]) -> None:
    for key, value in more.items():
        if isinstance(value, list) and isinstance(before := document.get(key), list):
            value = list(dict.fromkeys([*before, *value]))
        document[key] = value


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
    document = _starting_from(given["profile"], request.profile)
    _add(document, _from_options(given["profile"], request.profile))
    if kept := [entry for entry in given["env"] if "=" not in entry]:
        _add(document, {"env.keep": kept})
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
    _add(document, found.keys)
    console.show(_HEADER)
    for entry in (entry for entry in given["env"] if "=" in entry):
        console.show(f"# Left out, as its value may be secret: --env {entry.partition('=')[0]}")
    for note in found.notes:
        console.show(f"# Refused, and not suggested: {note}")
    console.show_lines(schema.to_toml(document))
    outcome = "this profile adds what it was refused" if found.keys else "there is nothing to add"
    console.say(f"the command ended with {result.exit_code}; {outcome}")
