"""`jail audit`."""

import datetime
import os
from collections.abc import Callable
from typing import Any

import click

from jail import places
from jail.audit.reading import RISKS, Chain, Filter, Reader
from jail.cli import console
from jail.policy import values


def _moment(ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    if text is None:
        return None
    try:
        try:
            at = datetime.datetime.now(datetime.UTC) - datetime.timedelta(
                seconds=values.duration(text) or 0
            )
        except ValueError:
            at = datetime.datetime.fromisoformat(text)
        return f"{at.astimezone(datetime.UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
    except (ValueError, OverflowError):
        raise click.BadParameter(
            "give an age such as 2h, or a time such as 2030-01-31T09:00."
        ) from None


def _filters(function: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option("--until", metavar="TIME", callback=_moment, help="As --since."),
        click.option("--since", metavar="TIME", callback=_moment, help="An age (2h) or ISO time."),
        click.option("--risk", type=click.Choice(RISKS), help="This class or higher."),
        click.option("--task-id", "--task", "task_id", metavar="ID"),
        click.option("--agent-id", "--agent", "agent_id", metavar="ID"),
    ):
        function = option(function)
    return function


@click.group(no_args_is_help=False)
def audit() -> None:
    """Read and check the record of what jails did."""


@audit.command()
@_filters
@click.option("--json", "as_json", is_flag=True, help="Print whole records, one a line.")
def show(as_json: bool, **wanted: str | None) -> None:
    """Print records, oldest first."""
    accepts = Filter(**wanted).accepts
    with Reader(places.state_dir()) as reader:
        for record in filter(accepts, filter(None, (line.record for line in reader.lines()))):
            if as_json:
                console.show_json(record)
                continue
            keys = ("time", "risk", "agent_id", "task_id", "action", "outcome", "target")
            cells = (str(record.get(key) or "-") for key in keys)
            console.show("{:.19}Z {:<6} {} {} {:<8} {:<9} {}".format(*cells))


@audit.command()
def check() -> int:
    """Follow the hash chain. Exits 1 if a record was edited or removed."""
    with Reader(places.state_dir()) as reader:
        chain = Chain(reader.head)
        for line in reader.lines():
            chain.feed(line)
        chain.finish()
    for problem in chain.problems:
        console.show(problem)
    torn = f", {chain.torn} unreadable lines skipped" if chain.torn else ""
    console.show(f"{'BROKEN' if chain.problems else 'ok'}: {chain.records} records{torn}")
    return int(bool(chain.problems))


@audit.command()
@_filters
@click.option("-o", "--output", metavar="FILE.html", required=True, type=click.Path(dir_okay=False))
def report(output: str, **wanted: str | None) -> None:
    """Write one self-contained HTML page."""
    from jail.audit import page

    with Reader(places.state_dir()) as reader:
        text = page.render(reader, Filter(**wanted))
    with open(output, "w", encoding="utf-8", opener=lambda p, f: os.open(p, f, 0o600)) as file:
        file.write(text)
