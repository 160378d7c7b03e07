"""`jail prune`."""

import contextlib
import fcntl
import os
import sys
import time
from collections.abc import Iterator

import click

from jail import places
from jail.errors import JailError, host_failures
from jail.features.images.storage import changes
from jail.linux import locks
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
    """Show old stages, checkpoints, homes and images, and what killed jails left; remove them.

    Nothing that is in use goes. Exits 1 if something could not be removed.
    """
    before = time.time() - _age(older_than)
    with _unwanted(before) as found:
        if not found:
            console.show(f"nothing to prune that is older than {older_than}")
            return 0
        console.show_table([("KIND", "NAME", "SIZE", "LAST USED", "WORKSPACE"), *map(_row, found)])
        if yes:
            return _remove_all(found)
    if not _confirm(found):
        return 0
    confirmed = {item[:2] for item in found}
    with _unwanted(before) as found:  # The question may have stood for hours.
        return _remove_all([item for item in found if item[:2] in confirmed])


@contextlib.contextmanager
def _unwanted(before: float) -> Iterator[list[Item]]:
    """Prunes take turns in this block, since even looking locks each item for a moment."""
    with contextlib.ExitStack() as turn:
        with host_failures("look through jail's state"):
            if os.path.isdir(state_dir := places.state_dir()):
                lock = turn.enter_context(locks.Lock(state_dir, os.O_DIRECTORY))
                if not lock.take():
                    console.say("waiting for another `jail prune`")
                    fcntl.flock(lock.fd, fcntl.LOCK_EX)
            found = finding.unwanted(state_dir, before)
        yield found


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
    if "held" in kinds:
        console.say("what live jails held back was never applied, and would be lost")
    if "home" in kinds:
        console.say("a home's logins and history would be lost")
    return console.confirm(f"remove these {len(found)}?")


def _remove_all(found: list[Item]) -> int:
    removed = 0
    for item in found:
        try:
            with host_failures("remove it"):
                item.remove()
            removed += 1
        except JailError as error:
            console.say(f"kept {item.kind} {item.name}: {error}")
    if any(item.kind == "image" for item in found):
        changes.collect(places.state_dir())
    console.show(f"removed: {removed}")
    return int(removed < len(found))
