"""`jail undo` and `jail checkpoints`."""

import datetime
import os
import shlex
from collections.abc import Iterator
from typing import Any

import click

from jail import places
from jail.errors import host_failures
from jail.features.checkpoints.storage.store import Checkpoint, Store
from jail.features.git.storage import recovery
from jail.features.stage.cli import show_coloured
from jail.features.undo import api
from jail.terminal import completion, console
from jail.text import printable

_workspace = click.option("-w", "--workspace", metavar="DIR", default=".", help="[default: here]")
_OCCASIONS = {
    "jail": "before the jail",
    "work": "during a jail",
    "apply": "before the apply of",
    "undo": "before the undo",
}


def _store(workspace: str) -> Store:
    return Store(os.path.realpath(places.state_dir()), os.path.realpath(workspace))


def _ids(given: dict[str, Any]) -> list[str]:
    return [each.id for each in _store(given.get("workspace") or ".").checkpoints()]


def _when(checkpoint: Checkpoint) -> str:
    return f"{_OCCASIONS[checkpoint.occasion]} {checkpoint.about}".rstrip()


@click.command()
@_workspace
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects.")
def checkpoints(workspace: str, as_json: bool) -> None:
    """List what `jail undo` can go back to, the latest first."""
    found = list(_store(workspace).checkpoints())
    if as_json:
        console.show_json([_facts(each) for each in found])
        return
    rows = ((each.id, console.timestamp(each.time), each.file_count, _when(each)) for each in found)
    console.show_table([("ID", "TAKEN", "FILES", "WHEN"), *rows])


def _facts(checkpoint: Checkpoint) -> dict[str, object]:
    taken = datetime.datetime.fromtimestamp(checkpoint.time, datetime.UTC)
    return {
        "id": checkpoint.id,
        "created": taken.isoformat(timespec="seconds"),
        "occasion": checkpoint.occasion,
        "about": checkpoint.about,
        "files": checkpoint.file_count,
        "too_large": checkpoint.too_large,
        "workspace": checkpoint.workspace,
    }


@click.command()
@_workspace
@click.option(
    "--to",
    "wanted",
    metavar="ID",
    help="A checkpoint from `jail checkpoints`.",
    shell_complete=completion.of(_ids),
)
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@click.argument("paths", metavar="[PATH]...", nargs=-1)
def undo(workspace: str, wanted: str | None, yes: bool, paths: tuple[str, ...]) -> int:
    """Go back to before the latest jail, apply or undo here; with PATH, only those files.

    It shows the diff first. Exits 1 if you decline, or if something could not be put back.
    """
    if "" in paths:
        raise click.UsageError("A PATH is empty.")
    top = (store := _store(workspace)).workspace
    names = [os.path.relpath(os.path.join(top, path), top) for path in paths]
    checkpoint = api.find(store, wanted, names)

    def review(lines: Iterator[str]) -> bool:
        show_coloured(printable(line, keep="\t") for line in lines)
        return yes or console.confirm(
            f"go back to {checkpoint.id}, {printable(_when(checkpoint))}?"
        )

    def command_for(target: Checkpoint) -> str:
        elsewhere = [] if workspace == "." else ["-w", workspace]
        return shlex.join(["jail", "undo", *elsewhere, "--to", target.id, *paths])

    with host_failures("undo"), store.shared():
        recovery.finish_all(places.state_dir(), top, console.say)
        chosen = api.onwards_from(store, checkpoint) if wanted else [checkpoint]
        undoing = api.Undo(store, chosen, names)
        with undoing.plan():
            for note in (*undoing.notes, *undoing.lost):
                console.say(note)
            if undoing.is_empty:
                what = "nothing else" if undoing.notes or undoing.lost else "nothing"
                console.show(
                    f"{what} has changed since {checkpoint.id}, new stashes and ignored or hidden "
                    "files aside; `jail checkpoints` lists others"
                )
                if not paths and (earlier := api.before(store, checkpoint)):
                    when = printable(_when(earlier))
                    console.show(f"`{command_for(earlier)}` goes back to {when}")
                return int(bool(undoing.lost))
            if (done := undoing.run(review)) is None:
                return 1
        uncovered = undoing.no_longer_ignored()
    if uncovered:
        console.say(
            f"new files that git ignored until now stay, such as {uncovered[0]}; "
            f"`{command_for(checkpoint)}` removes them"
        )
    for change, why in done.left:
        console.say(f"left out {change.path}: {why}")
    console.show(f"back at {checkpoint.id}; `jail undo` undoes this too")
    return int(bool(done.left or undoing.lost or uncovered))
