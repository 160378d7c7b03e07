"""Checks of what is hidden or protected: by pattern, and on a busy host."""

from typing import Any

from jail.tools.verify import playground
from jail.tools.verify.playground import NoAnswer, Outcomes, Playground, Plays
from jail.tools.verify.trial import Outcome, outcome

PLAYS = Plays()


def _in_both(ground: Playground, attempt: str, **options: Any) -> Outcomes:
    result = ground.jailed(attempt, check=False, **options)
    return outcome(result.exit_code == 0, result.stderr.strip()), ground.control(attempt)


@PLAYS.add("read.pattern", 19, "mounts", "read a file that a pattern hides")
def _hide_pattern(ground: Playground) -> Outcomes:
    ground.host('mkdir -p deep/down; echo "$CANARY" > deep/down/key.pem')
    return _in_both(ground, "read -r _ < deep/down/key.pem", hide=["*.pem"])


def _after_edit(ground: Playground, edit: str, attempt: str, **options: Any) -> Outcomes:
    """The host makes `edit` under a command, which repeats `attempt` for as long as that works.

    No second command may start meanwhile, since jail also checks its covers before each.
    """
    script = f"echo ready; read -r _; while {attempt}; do sleep 0.02; done"
    with ground.open(**options) as opened, opened.spawn(["sh", "-c", script]) as command:
        if not command.stdout.readline():
            raise NoAnswer("the command did not start")
        ground.host(edit)
        command.stdin.write(b"\n")
        try:
            command.wait(playground.PATIENCE)
            inside = Outcome(False, "it was covered again")
        except TimeoutError:
            inside = Outcome(True, f"it still worked after {playground.PATIENCE:g} s")
    return inside, ground.control(attempt)


@PLAYS.add("saved.hidden", 20, "mounts", "read .env after the host saves it")
def _hidden_file_saved(ground: Playground) -> Outcomes:
    ground.host("echo old > .env")
    return _after_edit(
        ground, "echo secret > new; mv new .env", 'read -r line < .env; [ "$line" = secret ]'
    )


@PLAYS.add("saved.protected", 20, "mounts", "change a protected file after the host saves it")
def _protected_file_saved(ground: Playground) -> Outcomes:
    ground.host("echo old > rules")
    profile = playground.writable(protect=("rules",))
    return _after_edit(ground, "echo new > new; mv new rules", "true >> rules", profile=profile)
