"""`jail stages`, `diff`, `apply` and `discard`."""

import dataclasses
import os
import re
from collections.abc import Iterable
from typing import Any

import click
from click.shell_completion import CompletionItem

from jail import places
from jail.errors import StageError, host_failures
from jail.features.git.storage import recovery
from jail.features.stage.api import reasons, stages as staged
from jail.features.stage.api.stages import Stage
from jail.features.stage.storage import store
from jail.features.stage.storage.changes import Change
from jail.terminal import completion, console


def _ids(given: dict[str, Any]) -> list[str]:
    return store.ids(places.state_dir())


def resumable(given: dict[str, Any]) -> list[str]:
    return ["last", *(stage.id for stage in staged.stages(given.get("workspace") or "."))]


def _complete_id_or_path(ctx: click.Context, param: object, start: str) -> list[CompletionItem]:
    ids = [] if ctx.params.get("words") else completion.of(_ids)(ctx, param, start)
    return list(map(CompletionItem, ids)) or [CompletionItem(start, type="file")]


_workspace = click.option(
    "-w", "--workspace", metavar="DIR", default=".", help="Without an ID, use its last stage."
)
_json = click.option("--json", "as_json", is_flag=True, help="Print a list of objects.")
_yes = click.option("-y", "--yes", is_flag=True, help="Do not ask.")
_id_and_paths = click.argument(
    "words", metavar="[ID] [PATH]...", nargs=-1, shell_complete=_complete_id_or_path
)
_COLOURS = (
    (("diff --git ", "--- a/", "--- /dev/null", "+++ b/", "+++ /dev/null"), "1"),
    (("+", "added "), "32"),
    (("-", "deleted "), "31"),
    (("changed ",), "33"),
    (("@@ ", "folded "), "36"),
)


def _find(stage_id: str | None, workspace: str) -> Stage:
    if stage_id:
        return Stage(stage_id)
    if not (found := staged.stages(workspace)):
        raise StageError(f"there is no stage for {os.path.realpath(workspace)}; see `jail stages`")
    for other in found[1:]:
        if other.is_held:
            console.say(f"more is held for review; see `jail diff {other.id}`")
    return found[0]


def _stage_and_paths(words: tuple[str, ...], workspace: str) -> tuple[Stage, tuple[str, ...]]:
    if words and re.fullmatch(r"[0-9a-f]{12}", words[0]):
        return Stage(words[0]), words[1:]
    return _find(None, workspace), words


def _row(stage: Stage) -> tuple[object, ...]:
    try:
        count = len(stage.changes())
    except StageError:
        count = None
    created = stage.created.isoformat(timespec="seconds")
    command = "(held back from live jails)" if stage.is_held else stage.command
    return (
        stage.id,
        created,
        count,
        stage.agent_id,
        stage.task_id,
        stage.workspace,
        stage.branch,
        command,
    )


@click.command()
@click.option("-w", "--workspace", metavar="DIR", help="Only this workspace's.")
@_json
def stages(workspace: str | None, as_json: bool) -> None:
    """List the stages that wait for review, the last used first."""
    keys = ("id", "created", "changes", "agent_id", "task_id", "workspace", "branch", "command")
    rows = map(_row, staged.stages(workspace))
    if as_json:
        console.show_json([dict(zip(keys, row, strict=True)) for row in rows])
    else:
        cells = ([cell if cell is not None else "-" for cell in row] for row in rows)
        console.show_table([[key.removesuffix("_id").upper() for key in keys], *cells])


@click.command()
@_workspace
@click.option("--stat", is_flag=True, help="Only list the changes.")
@click.option("--all", "unfold", is_flag=True, help="Also show ignored files, and commits in full.")
@click.option("--patch", is_flag=True, help="Print what apply would do, for `git apply`.")
@click.option(
    "--color",
    type=click.Choice(["auto", "always", "never"]),
    default="auto",
    help="With auto, on a terminal unless NO_COLOR is set.",
)
@_json
@_id_and_paths
def diff(
    words: tuple[str, ...],
    workspace: str,
    stat: bool,
    unfold: bool,
    patch: bool,
    color: str,
    as_json: bool,
) -> None:
    """Show what a stage would change or a live jail held back, or only at PATH."""
    if patch and (stat or as_json):
        raise click.UsageError("--patch goes with neither --stat nor --json.")
    stage, paths = _stage_and_paths(words, workspace)
    if as_json:
        with stage._reading() as contents:
            console.show_json([dataclasses.asdict(c) for c in stage._selected(contents, paths)])
        return
    if patch:
        lines = stage._patch_lines(paths, console.say)
    else:
        lines = stage._diff_lines(paths, contents=not stat, fold=not unfold)
    show_coloured(lines, color)


def show_coloured(lines: Iterable[str], color: str = "auto") -> None:
    if color == "auto" and os.isatty(1) and not os.environ.get("NO_COLOR"):
        color = "never" if os.environ.get("TERM") == "dumb" else "always"
    for line in lines:  # Our own words or signs start each, so a jail cannot choose its colour.
        codes = (code for starts, code in _COLOURS if line.startswith(starts))
        console.show(line, next(codes, "") if color == "always" else "")


def _say_what_was_set_aside(stage: Stage) -> None:
    for path in stage._set_aside:
        console.say(f"kept {path}: the host changed that file while an apply was unfinished")


def _counted(count: int) -> str:
    return "1 change" if count == 1 else f"{count} changes"


def _confirm(changes: list[Change]) -> bool:
    for change in changes:
        note = "  (the host would execute it)" if change.executed else ""
        console.show(f"{change.action:<8}{change.path}{note}")
    naming = " and those paths" if any(change.executed for change in changes) else ""
    return console.confirm(f"apply {_counted(len(changes))}?", f"pass --yes{naming}")


@click.command()
@_workspace
@_yes
@click.option(
    "--theirs", metavar="PATH", multiple=True, help="Take the stage's side of a conflict."
)
@_id_and_paths
def apply(words: tuple[str, ...], workspace: str, yes: bool, theirs: tuple[str, ...]) -> int:
    """Bring in a stage's changes or what a live jail held back, or only those at PATH.

    Files that the host would execute are left out unless named, which is no failure. Exits 1 if
    any other change is left out, as for a conflict, or if you decline.
    """
    with host_failures("finish for a jail that was killed"):
        has_finished = recovery.finish_all(
            places.state_dir(), os.path.realpath(workspace), console.say
        )
    if has_finished and not words and not staged.stages(workspace):
        console.show("all that the last jail did in git has arrived")
        return 0
    stage, paths = _stage_and_paths(words, workspace)
    # All that a live jail holds back would be executed, so there a yes to the list names it.
    is_all_named = stage.is_held and not yes
    done = stage._apply(paths, None if yes else _confirm, theirs, is_all_named=is_all_named)
    _say_what_was_set_aside(stage)
    for warning in done.warnings:
        console.say(warning)
    for change, why in done.left:
        if not isinstance(why, reasons.Declined):
            console.say(f"left out {change.path}: {why}")
    has_more = paths and any(each.id == stage.id for each in staged.stages(stage.workspace))
    rest = ", which still has more" if has_more else ""
    console.show(f"applied {_counted(len(done.applied))} from stage {stage.id}{rest}")
    return int(any(not isinstance(why, reasons.ByRule) for _, why in done.left))


@click.command()
@_workspace
@_yes
@click.argument("stage_id", metavar="[ID]", required=False, shell_complete=completion.of(_ids))
def discard(stage_id: str | None, workspace: str, yes: bool) -> int:
    """Throw away a stage, or what a live jail held back. On a terminal it asks; a no exits 1."""
    stage = _find(stage_id, workspace)
    if not yes and os.isatty(0):
        try:
            console.show_lines(stage.diff(contents=False, fold=True))
        except StageError as error:  # An unreadable stage can still be discarded.
            console.say(str(error))
        if not console.confirm(f"discard stage {stage.id} of {stage.workspace}?"):
            return 1
    stage.discard()
    for line in stage._told:
        console.say(line)
    _say_what_was_set_aside(stage)
    console.show(f"discarded stage {stage.id}")
    return 0
