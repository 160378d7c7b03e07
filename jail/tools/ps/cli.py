"""`jail ps`, `kill` and `publish`."""

import contextlib
import shlex
from typing import Any

import click

from jail.errors import JailError
from jail.features.named.client.remote import RemoteLink
from jail.features.network import publishing
from jail.protocol.client import Describe, Description
from jail.terminal import completion, console
from jail.tools.ps import listing, running

_HEADINGS = "ID NAME PROFILE AGE PROCS CPU MEMORY PORTS LABELS WORKSPACE COMMAND"
_LABELS = ("agent", "task")


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects.")
def ps(as_json: bool) -> None:
    """List your running jails. Root sees everyone's."""
    found = listing.descriptions()
    if as_json:
        console.show_json(found)
        return
    rows = [
        (
            jail["id"],
            jail["name"] or "-",
            jail["profile"],
            f"{jail['age']:.0f}s",
            jail["processes"],
            f"{jail['cpu_time']:.1f}s",
            f"{jail['memory'] / 2**20:.0f}M",
            ",".join("{host}:{jail}".format_map(ports) for ports in jail["published"]) or "-",
            " ".join(f"{key}={jail[f'{key}_id']}" for key in _LABELS if jail[f"{key}_id"]) or "-",
            jail["workspace"],
            "; ".join(map(shlex.join, jail["commands"]))[:200] or "(idle)",
        )
        for jail in found
    ]
    console.show_table([_HEADINGS.split(), *rows])


def _names_or_ids(given: dict[str, Any]) -> list[str]:
    return [jail.labels.get("JAIL_NAME", jail.id) for jail in running.jails()]


@click.command()
@click.argument("jail_id", metavar="ID|NAME", shell_complete=completion.of(_names_or_ids))
def kill(jail_id: str) -> int:
    """End a running jail and everything in it. Give its name, or the start of its id."""
    if jail := _find(jail_id):
        running.kill(jail)
    return 0 if jail else 1


@click.command()
@click.argument("jail_id", metavar="ID|NAME", shell_complete=completion.of(_names_or_ids))
@click.argument("port", metavar="[OUTSIDE:]PORT")
def publish(jail_id: str, port: str) -> int:
    """Offer a port of a running jail that may ask on this host's 127.0.0.1, until the jail ends.

    Outside port 0 picks a free one. It prints the address.
    """
    if jail := _find(jail_id):
        console.show(f"127.0.0.1:{publishing.publish(jail.id, port)[0]}")
    return 0 if jail else 1


def _find(jail_id: str) -> running.Running | None:
    jails = list(running.jails())
    matches = [jail for jail in jails if jail.labels.get("JAIL_NAME") == jail_id]
    if len(matches) > 1:  # Each state directory has its own names. Ours is meant.
        with (
            contextlib.suppress(JailError),
            contextlib.closing(RemoteLink(jail_id, console.say)) as link,
        ):
            own = link.ask(Describe(), Description).id
            matches = [jail for jail in matches if jail.id == own]
    matches = matches or [jail for jail in jails if jail_id and jail.id.startswith(jail_id)]
    if len(matches) == 1:
        return matches[0]
    count = "more than one" if matches else "no"
    console.say(f"{count} running jail has the id or name {jail_id}; see `jail ps`")
    return None
