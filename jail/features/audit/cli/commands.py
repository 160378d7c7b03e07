"""`jail audit`."""

import contextlib
import datetime
import re
import sys
from collections.abc import Callable
from typing import Any

import click

from jail import places
from jail.features.audit.storage.following import Follower
from jail.features.audit.storage.reading import RISKS, Chain, Filter, Reader, Record
from jail.linux.descriptors import poller
from jail.policy import values
from jail.terminal import console, output

_FOLLOW_EVERY_MS = 250
_ISO_DATE = re.compile(r"\d{4}-|\d{4}W|\d{8}($|[T ]\d)")


def _moment(ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    if text is None:
        return None
    try:
        return _as_in_the_log(_time(text.strip()))
    except (ValueError, OverflowError):
        raise click.BadParameter(
            f"{values.shown(text)} is neither an age with its unit, such as 30m, 2h or 7d, nor a "
            "date or time, such as 2030-01-31 or 2030-01-31T09:00."
        ) from None


def _as_in_the_log(at: datetime.datetime) -> str:
    return at.astimezone(datetime.UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def _time(text: str) -> datetime.datetime:
    if _ISO_DATE.match(text):
        return datetime.datetime.fromisoformat(text)
    if (age := values.duration_with_unit(text)) is None:
        raise ValueError("no age")
    return datetime.datetime.now(datetime.UTC) - datetime.timedelta(seconds=age)


def _filters(function: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option("--until", metavar="TIME", callback=_moment, help="As --since."),
        click.option("--since", metavar="TIME", callback=_moment, help="An age (2h) or ISO time."),
        click.option("--risk", type=click.Choice(RISKS), help="This risk or higher."),
        click.option("--task-id", "--task", "task_id", metavar="ID", help="Only this task's."),
        click.option("--agent-id", "--agent", "agent_id", metavar="ID", help="Only this agent's."),
    ):
        function = option(function)
    return function


@click.group(no_args_is_help=False)
def audit() -> None:
    """Read and check the record of what jails did."""


@audit.command()
@_filters
@click.option("--json", "as_json", is_flag=True, help="Print whole records, one a line.")
@click.option("-f", "--follow", is_flag=True, help="Go on printing records as they are written.")
def show(as_json: bool, follow: bool, **wanted: str | None) -> None:
    """Print records, oldest first."""
    chosen = Filter(**wanted)
    print_record = console.show_json if as_json else _print_line
    if follow:
        _follow(chosen, print_record)
        return
    with Reader(places.state_dir()) as reader:
        for line in reader.lines(chosen):
            if line.record and chosen.accepts(line.record):
                print_record(line.record)


def _print_line(record: Record) -> None:
    keys = ("time", "risk", "agent_id", "task_id", "action", "outcome", "target")
    cells = (str(record.get(key) or "-") for key in keys)
    console.show("{:.19}Z {:<6} {} {} {:<8} {:<9} {}".format(*cells))


def _follow(chosen: Filter, print_record: Callable[[Record], None]) -> None:
    """Returns once --until has passed, or nobody reads our output any more."""
    hangup = poller(sys.stdout, events=0)  # poll(2) reports an error or a hangup unasked.
    last: int | None = None
    with contextlib.closing(Follower(places.state_dir(), chosen)) as follower:
        while True:
            now = _as_in_the_log(datetime.datetime.now(datetime.UTC))
            for record in follower.new_records():
                if last is not None and record["seq"] != last + 1:
                    console.say(f"the log jumps from record {last} to record {record['seq']}")
                last = record["seq"]
                if chosen.accepts(record):
                    print_record(record)
            sys.stdout.flush()
            is_over = chosen.until and now > chosen.until
            if is_over or sys.__stdout__ is None or hangup.poll(_FOLLOW_EVERY_MS):
                return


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
@click.option(
    "-o",
    "--output",
    "file",
    metavar="FILE.html",
    required=True,
    type=click.Path(dir_okay=False, readable=False),
    help="Where to write it.",
)
def report(file: str, **wanted: str | None) -> None:
    """Write one self-contained HTML page."""
    from jail.features.audit.cli import page

    with Reader(places.state_dir()) as reader:
        text = page.render(reader, Filter(**wanted))
    output.write(file, text, 0o600)
