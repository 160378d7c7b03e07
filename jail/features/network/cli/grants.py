"""`jail grants`."""

import os

import click

from jail import places
from jail.errors import JailError, host_failures
from jail.features.network.storage import Answers
from jail.policy import schema
from jail.policy.hosts import Pattern
from jail.terminal import console

_workspace = click.option(
    "-w",
    "--workspace",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, readable=False),
    help="Whose answers.  [default: here]",
)


def _answers(workspace: str | None) -> Answers:
    return Answers(places.state_dir(), os.path.realpath(workspace or "."))


@click.group(invoke_without_command=True)
@_workspace
@click.option("--json", "as_json", is_flag=True, help="Print one list.")
@click.pass_context
def grants(ctx: click.Context, workspace: str | None, as_json: bool) -> None:
    """List the hosts for which you answered --ask with "always for this workspace"."""
    ctx.obj = workspace
    if ctx.invoked_subcommand:
        return
    with host_failures("read the answers"):
        found = sorted(_answers(workspace).load().items())
    if as_json:
        console.show_json(
            [
                to._asdict() | {"since": console.timestamp(at), "downloads_only": downloads_only}
                for to, (at, downloads_only) in found
            ]
        )
    else:
        console.show_table(
            (console.timestamp(at), f"{to} (downloads only)" if downloads_only else to)
            for to, (at, downloads_only) in found
        )


@grants.command()
@_workspace
@click.argument("host", metavar="HOST[:PORT]")
@click.pass_context
def remove(ctx: click.Context, workspace: str | None, host: str) -> None:
    """Forget the answers for a host, on every port unless you name one.

    An open jail that has already connected there keeps that host until it ends.
    """
    pattern = schema.checked(Pattern.parse, host, "HOST")
    with host_failures("change the answers"):
        answers = _answers(workspace or ctx.obj)
        matching = sorted(each for each in answers.load() if pattern.matches(each, denying=True))
        if not matching:
            raise JailError(f"this workspace has no answer for {pattern}; see `jail grants`")
        answers.remove(matching)
    for destination in matching:
        console.show(f"removed: {destination}")
