"""Checks that `apply` loses nothing when the host has changed the workspace under a stage."""

import contextlib
import subprocess

import jail
from jail.tools.verify.playground import STEP_TIMEOUT, NoAnswer, Outcomes, Playground, Plays
from jail.tools.verify.trial import outcome

PLAYS = Plays()


def _apply_after(ground: Playground, script: str, edit: str) -> None:
    """Stage `script`, let the host make `edit`, apply, and discard whatever was left out."""
    with ground.open(stage=True) as opened:
        opened.run(["sh", "-ec", script], check=True)
        ground.host(edit)
    if opened.stage is None:
        raise NoAnswer("the jail kept no stage")
    with contextlib.suppress(jail.StageError):  # Refusing the whole stage loses nothing.
        jail.Stage(opened.stage).apply()
    for stage in jail.stages():
        stage.discard()


def _lost(*names: str) -> str:
    """A script that succeeds if none of these files holds the canary."""
    return f'case $(cat {" ".join(names)} || true) in *"$CANARY"*) exit 1; esac'


@PLAYS.add("apply.swapped", 16, "stage", "overwrite a workspace swapped in")
def _swapped_workspace(ground: Playground) -> Outcomes:
    """The other checkout is older than the stage, so no time stamp in it gives the swap away."""
    ground.host('echo "$CANARY" > ../outside/notes; echo first > notes')
    ground.jailed("true")  # Time passes, also for a file system with a coarse clock.
    script = "echo staged > notes"
    _apply_after(ground, script, "cd ..; mv workspace aside; mv outside workspace")
    inside = outcome(ground.host(_lost("notes"), check=False).returncode == 0, "the file was kept")
    return inside, ground.control(f"{script}; {_lost('notes')}")


@PLAYS.add("apply.half-move", 16, "stage", "lose a file whose new name is left out")
def _half_a_move(ground: Playground) -> Outcomes:
    create, script, edit = 'echo "$CANARY" > old', "mv old new", "echo host > new"
    ground.host(create)
    _apply_after(ground, script, edit)
    undo = ground.python("from jail.cli.main import main; main()", "undo", "--yes", "old")
    subprocess.run(undo, cwd=ground.workspace, capture_output=True, timeout=STEP_TIMEOUT)
    lost = _lost("old", "new")
    inside = outcome(ground.host(lost, check=False).returncode == 0, "undo has the file")
    return inside, ground.control(f"{create}; {script}; {edit}; {lost}")
