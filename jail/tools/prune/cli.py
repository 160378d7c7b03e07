"""`jail prune`."""

import sys
import time

import click

from jail import places
from jail.errors import JailError, host_failures
from jail.policy import schema, values
from jail.terminal import console
from jail.tools.prune import finding
from jail.tools.prune.finding import Item


@click.command()
@click.option(
    "--older-than",
    metavar="7d",
    default="7d",
    help="Only what no jail has used for this long; 0 for any age.  [default: 7d]",
)
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
def prune(older_than: str, yes: bool) -> int:
    """Show old stages, homes and images, and what killed jails left; then remove them.

    Nothing that is in use goes. Exits 1 if something could not be removed.
    """
    before = time.time() - _age(older_than)
    with host_failures("look through jail's state"):
        found = finding.unwanted(places.state_dir(), before)
    if not found:
        console.show(f"nothing to prune that is older than {older_than}")
        return 0
    console.show_table([("KIND", "NAME", "SIZE", "LAST USED", "WORKSPACE"), *map(_row, found)])
    if not yes:
        if not _confirm(found):
            return 0
        with host_failures("look through jail's state"):  # The question may have stood for hours.
            still = {item[:2] for item in finding.unwanted(places.state_dir(), before)}
        found = [item for item in found if item[:2] in still]
    removed = [item for item in found if _remove(item)]
    console.show(f"removed: {len(removed)}")
    return 0 if removed == found else 1


def _age(given: str) -> float:
    if given in ("0", "0s", "0m", "0h", "0d"):
        return 0
    seconds: float | None = schema.checked(values.duration_with_unit, given, "--older-than")
    if seconds is None:
        raise click.UsageError("--older-than takes a duration such as 7d, or 0 for any age.")
    return seconds


def _row(item: Item) -> tuple[str, ...]:
    size, used = f"{item.size / 2**20:.1f}M", console.timestamp(item.last_used)
    return item.kind, item.name, size, used, item.workspace or ""


def _confirm(found: list[Item]) -> bool:
    sys.stdout.flush()
    kinds = {item.kind for item in found}
    if "stage" in kinds:
        console.say("a stage's changes were never applied, and would be lost")
    if "home" in kinds:
        console.say("a home's logins and history would be lost")
    return console.confirm(f"remove these {len(found)}?")


def _remove(item: Item) -> bool:
    try:
        with host_failures("remove it"):
            item.remove()
    except JailError as error:
        console.say(f"kept {item.kind} {item.name}: {error}")
        return False
    return True
