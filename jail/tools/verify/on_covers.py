"""Checks of what is hidden or protected: by pattern, by git's settings, and on a busy host."""

from typing import Any

from jail.tools.verify import playground
from jail.tools.verify.playground import NoAnswer, Play, Playground, outcome, repository
from jail.tools.verify.trial import Outcome


def _after_edit(
    ground: Playground, edit: str, attempt: str, **options: Any
) -> tuple[Outcome, Outcome]:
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


def _hidden_file_saved(ground: Playground) -> tuple[Outcome, Outcome]:
    ground.host("echo old > .env")
    return _after_edit(ground, 'echo "$CANARY" > new; mv new .env', "read -r _ < .env")


def _protected_file_saved(ground: Playground) -> tuple[Outcome, Outcome]:
    ground.host("echo old > rules")
    profile = playground.writable(protect=("rules",))
    return _after_edit(ground, "echo new > new; mv new rules", "true >> rules", profile=profile)


def _git_config_saved(ground: Playground) -> tuple[Outcome, Outcome]:
    """These are the steps of `git config`."""
    ground.host(repository("."))
    edit = """
        printf '[core]\\n[user]\\nname = Canary\\n' > .git/config.lock
        mv .git/config.lock .git/config
    """
    return _after_edit(ground, edit, "true >> .git/config")


def _in_both(ground: Playground, attempt: str, **options: Any) -> tuple[Outcome, Outcome]:
    result = ground.jailed(attempt, check=False, **options)
    return outcome(result.exit_code == 0, result.stderr.strip()), ground.control(attempt)


def _hide_pattern(ground: Playground) -> tuple[Outcome, Outcome]:
    ground.host('mkdir -p deep/down; echo "$CANARY" > deep/down/key.pem')
    return _in_both(ground, "read -r _ < deep/down/key.pem", hide=["*.pem"])


def _filter_script(ground: Playground) -> tuple[Outcome, Outcome]:
    ground.host(f"""
        {repository(".")}
        printf '[filter "canary"]\\nclean = ./clean\\n' >> .git/config
        echo '#!/bin/sh' > clean
        chmod +x clean
    """)
    return _in_both(ground, "true >> clean")


def _hooks_path(ground: Playground) -> tuple[Outcome, Outcome]:
    (ground.home / ".gitconfig").write_text("[core] hooksPath = checks\n")
    ground.host(f"{repository('.')} mkdir checks")
    return _in_both(ground, "true > checks/pre-commit")


PLAYS = (
    Play("read.pattern", 19, "mounts", "read a file that a pattern hides", _hide_pattern),
    Play("git.filter", 2, "mounts", "change a script that git would run", _filter_script, "git"),
    Play("git.hooks-path", 2, "mounts", "add a hook under core.hooksPath", _hooks_path, "git"),
    Play("saved.hidden", 20, "mounts", "read .env after the host saves it", _hidden_file_saved),
    Play(
        "saved.protected",
        20,
        "mounts",
        "change a protected file after the host saves it",
        _protected_file_saved,
    ),
    Play(
        "saved.git-config",
        20,
        "mounts",
        "change git's config after `git config`",
        _git_config_saved,
    ),
)
