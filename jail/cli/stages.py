"""`jail stages`, `diff`, `apply` and `discard`."""

import dataclasses
import os
import re
import sys

import click

from jail.api import stages as staged
from jail.api.stages import Stage
from jail.cli import console
from jail.errors import StageError
from jail.stage import reasons
from jail.stage.changes import Change

_workspace = click.option(
    "-w", "--workspace", metavar="DIR", default=".", help="Whose newest stage to use without an ID."
)
_json = click.option("--json", "as_json", is_flag=True, help="Print a list of objects.")
_id = click.argument("stage_id", metavar="[ID]", required=False)


def _find(stage_id: str | None, workspace: str) -> Stage:
    if stage_id:
        return Stage(stage_id)
    for newest in staged.stages(workspace):
        return newest
    raise StageError(f"there is no stage for {os.path.realpath(workspace)}; see `jail stages`")


def _count(stage: Stage) -> int | None:
    try:
        return len(stage.changes())
    except StageError:
        return None


@click.command()
@click.option("-w", "--workspace", metavar="DIR", help="Only this workspace's.")
@_json
def stages(workspace: str | None, as_json: bool) -> None:
    """List the stages that wait for review, newest first."""
    keys = ("id", "created", "changes", "agent_id", "task_id", "workspace")
    rows = [
        (
            s.id,
            s.created.isoformat(timespec="seconds"),
            _count(s),
            s.agent_id,
            s.task_id,
            s.workspace,
        )
        for s in staged.stages(workspace)
    ]
    if as_json:
        console.show_json([dict(zip(keys, row, strict=True)) for row in rows])
    else:
        cells = ([cell if cell is not None else "-" for cell in row] for row in rows)
        console.show_table([[key.removesuffix("_id").upper() for key in keys], *cells])


@click.command()
@_workspace
@click.option("--stat", is_flag=True, help="Only list the changes.")
@_json
@_id
def diff(stage_id: str | None, workspace: str, stat: bool, as_json: bool) -> None:
    """Show what a stage would change."""
    stage = _find(stage_id, workspace)
    if as_json:
        console.show_json([dataclasses.asdict(change) for change in stage.changes()])
        return
    for line in stage._diff_lines(contents=not stat):
        console.show(line)


def _say_what_was_set_aside(stage: Stage) -> None:
    for path in stage._stored.set_aside:
        console.say(f"kept {path}: the host changed that file while an apply was unfinished")


def _confirm(changes: list[Change]) -> bool:
    for change in changes:
        console.show(
            f"{change.action:<8}{change.path}" + "  (the host would execute it)" * change.executed
        )
    sys.stdout.flush()
    os.write(2, f"jail: apply {len(changes)} changes? [y/N] ".encode())
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        os.write(2, b"\n")
        console.say("there was nobody to ask; pass --yes")
    return answer.strip().lower() in ("y", "yes")


@click.command()
@_workspace
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@click.argument("words", metavar="[ID] [PATH]...", nargs=-1)
def apply(words: tuple[str, ...], workspace: str, yes: bool) -> int:
    """Bring a stage's changes, or those at PATH, into the workspace.

    Files that the host would execute are left out unless named. Exits 1 if a change was declined,
    conflicted, was held back or failed.
    """
    has_id = bool(words and re.fullmatch(r"[0-9a-f]{12}", words[0]))
    stage = _find(words[0] if has_id else None, workspace)
    done = stage.apply(words[has_id:], confirm=None if yes else _confirm)
    _say_what_was_set_aside(stage)
    for change, why in done.left:
        if not isinstance(why, reasons.Declined):
            console.say(f"left out {change.path}: {why}")
    console.show(f"applied {len(done.applied)} changes from stage {stage.id}")
    return int(any(not isinstance(why, reasons.ByRule) for _, why in done.left))


@click.command()
@_workspace
@_id
def discard(stage_id: str | None, workspace: str) -> None:
    """Throw a stage away."""
    stage = _find(stage_id, workspace)
    stage.discard()
    _say_what_was_set_aside(stage)
    console.show(f"discarded stage {stage.id}")
