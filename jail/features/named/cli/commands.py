"""`jail start`, `jail exec`, `jail logs` and `jail stop`, as click sees them."""

import contextlib
import os
import socket
from collections.abc import Iterator
from typing import Any

import click

from jail.features.named.cli import exec as client
from jail.features.named.client import connecting, stopping
from jail.features.named.storage import claim, names
from jail.linux import rlimits
from jail.linux.descriptors import closing
from jail.policy import schema, values
from jail.terminal import completion, console, options


def running_names(given: dict[str, Any]) -> Iterator[str]:
    if given.get("command"):  # `jail exec` has its name already.
        return
    for name, ending in map(os.path.splitext, sorted(os.listdir(names.directory()))):
        if ending == ".lock":
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with contextlib.suppress(OSError), closing(os.open(names.lock_path(name), flags)) as fd:
                if claim.holder(fd) is not None:
                    yield name


complete_name = completion.of(running_names)


@click.command()
@options.jail_options(table=options.RESUMING)
@click.option("--name", required=True, help="What `jail exec` and `jail stop` call it.")
@click.option("--idle", metavar="8h", help="End it once no client has used it for this long.")
@click.option("--foreground", is_flag=True, help="Be its owner, as a systemd service needs.")
@click.option("--exist-ok", is_flag=True, help="Succeed if it is running with the same grants.")
def start(name: str, idle: str | None, foreground: bool, exist_ok: bool, **given: Any) -> int:
    """Open a jail that outlives this command."""
    from jail.features.named.owner import sharing

    if exist_ok and foreground:
        raise click.UsageError("--exist-ok cannot go with --foreground.")
    asked = options.request(given)
    asked = asked._replace(hooks=asked.hooks._replace(name=names.checked(name)))
    seconds = None if idle is None else schema.checked(values.duration_with_unit, idle, "idle")
    if not foreground:
        link, warnings = sharing.start(asked, seconds, exist_ok)
        link.close()
        if warnings is not None:
            _announce(name, warnings)
        return 0
    from jail.features.named.owner import serving

    def on_ready(_: str, warnings: list[str]) -> None:
        _announce(name, warnings)
        _tell_systemd(b"READY=1")

    rlimits.raise_open_files()  # An owner holds a few descriptors for each client.
    if serving.serve(asked, seconds, on_ready):
        return 0
    console.say(f"the jail {name} was killed; `jail audit show` has the cause")
    return console.FAILED


def _announce(name: str, warnings: list[str]) -> None:
    for warning in warnings:
        console.say(f"warning: {warning}")
    console.say(f"started {name}; use `jail exec {name} -- COMMAND`, then `jail stop {name}`")


def _tell_systemd(state: bytes) -> None:
    """As sd_notify(3), for a unit of Type=notify."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.sendto(state, "\0" + address[1:] if address.startswith("@") else address)


class _NameFirst(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, client.options_first(args))


@click.command("exec", cls=_NameFirst, context_settings=options.TAKES_A_COMMAND)
@options.jail_options(table=client.OPTIONS)
@click.argument(
    "command",
    metavar="NAME -- COMMAND",
    nargs=-1,
    type=click.UNPROCESSED,
    shell_complete=complete_name,
)
def exec(**given: Any) -> int:
    """Run COMMAND in a named jail. Streams, signals and statuses are those of `jail run`."""
    if len(given["command"]) < 2:
        raise click.UsageError("Give the jail's name and a command.")
    return client.execute(**given)


@click.command()
@click.option("-f", "--follow", is_flag=True, help="Go on until the commands have ended.")
@click.argument("name", shell_complete=complete_name)
@click.argument("command_id", metavar="[COMMAND-ID]", required=False)
def logs(name: str, command_id: str | None, follow: bool) -> None:
    """Show the output of a named jail's detached commands, or of one, and how each has ended."""
    from jail.features.named.cli.logs import show

    show(names.checked(name), command_id, follow)


@click.command()
@click.argument("name", shell_complete=complete_name)
def stop(name: str) -> int:
    """End a named jail and everything in it. Exits 1 if it was not running."""
    jail_id = stopping.stop(name)
    if jail_id is None:
        console.say(str(connecting.not_running(name)))
        return 1
    if jail_id and (stage := _stage_of(jail_id)):  # One that was still starting has no id yet.
        console.say_staged(stage)
    return 0


def _stage_of(jail_id: str) -> str | None:
    from jail import places
    from jail.features.stage.storage import store

    stages = store.stored(places.state_dir())
    return next((stage.id for stage in stages if stage.facts.get("jail") == jail_id), None)
