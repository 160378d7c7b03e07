"""`jail homes`."""

import os
from typing import Any

import click

from jail import places
from jail.errors import JailError, host_failures
from jail.features.homes.storage import store
from jail.terminal import completion, console


def home_names(given: dict[str, Any]) -> list[str]:
    return ["project", *store.names(places.state_dir())]


@click.group(invoke_without_command=True)
@click.option("--json", "as_json", is_flag=True, help="Print one list.")
@click.pass_context
def homes(ctx: click.Context, as_json: bool) -> None:
    """List the homes that last, which --home makes."""
    if ctx.invoked_subcommand:
        return
    with host_failures("list the homes"):
        found = store.listing(places.state_dir())
    if as_json:
        console.show_json(
            [h._asdict() | {"last_used": console.timestamp(h.last_used)} for h in found]
        )
    elif found:
        console.show_table(
            [("NAME", "SIZE", "LAST USED", "PROFILE", "WORKSPACE"), *map(_row, found)]
        )


def _row(home: store.Listed) -> tuple[str, ...]:
    used = "in use" if home.in_use else console.timestamp(home.last_used)
    return home.name, f"{home.size / 2**20:.1f}M", used, home.profile or "", home.workspace or ""


@homes.command()
@click.argument("name", shell_complete=completion.of(home_names))
def remove(name: str) -> None:
    """Delete a home, with its logins and caches. `project` means this directory's own."""
    with host_failures(f"remove the home {name}"):
        if name == "project":
            name = _only_home_here()
        store.remove(places.state_dir(), name)
    console.show(f"removed: {name}")


def _only_home_here() -> str:
    found = store.of_project(places.state_dir(), os.getcwd())
    if len(found) > 1:
        choices = ", ".join(f"{name} ({profile})" for name, profile in found.items())
        raise JailError(f"this directory has a home for each profile; name one of {choices}")
    if not found:
        raise JailError("there is no home for this directory; see `jail homes`")
    return next(iter(found))
