"""When the user moves the workspace under a jail, the jail ends and its work in git follows."""

import os
import signal
import subprocess

import pytest
from staging import on_host
from support import JAIL, eventually, git, sh

import jail
from jail import places
from jail.features.git.storage import writers

COMMIT = "echo a > a; git add a; git commit -qm a"

pytestmark = pytest.mark.usefixtures("repository")


def run_and_move(top, script, first="true", options=(), moving=None):
    """Runs `script` after the move, and before jail sees that. Returns the path and the message."""
    script = f"{first}; echo; until [ -e go ]; do sleep 0.05; done; ({script}); rm go"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*JAIL, "run", "-p", "dev", *options, "sh", "-c", script]
    with subprocess.Popen(command, text=True, cwd=top, **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGSTOP)
        try:
            (moving or top).rename(moved := top.with_name("moved"))
            (flag := (top if moving else moved) / "go").touch()
            assert eventually(lambda: not flag.exists())
        finally:
            process.send_signal(signal.SIGCONT)
        return moved, process.communicate()[1]


def history(top, *where):
    return git("log", "--format=%s", *where, cwd=top).split()


def test_its_commits_and_index_arrive(ws):
    moved, said = run_and_move(ws, COMMIT)
    assert "was moved" in said and history(moved) == ["a", "first"]
    assert git("status", "--short", cwd=moved) == ""


def test_so_do_those_of_a_linked_worktree(tmp_path):
    git("worktree", "add", "-q", tmp_path / "tree")
    moved, _ = run_and_move(tmp_path / "tree", COMMIT)
    assert history(moved) == ["a", "first"] and git("status", "--short", cwd=moved) == ""


def test_and_those_of_a_repository_that_the_command_made(ws):
    first = "git init -q new; git -C new commit -qm first --allow-empty; sleep 2"
    moved, _ = run_and_move(ws, f"cd new; {COMMIT}", first)
    assert history(moved / "new") == ["a", "first"]


def test_a_hidden_file_stays_out_of_them(ws):
    (ws / ".git/info/exclude").write_text(".env\n")
    (ws / ".env").write_text("KEY=canary\n")
    moved, _ = run_and_move(ws, f"git add -f .env; {COMMIT}")
    kept = git("branch", "--list", "--format=%(refname:short)", "main-jail-*", cwd=moved).strip()
    git("merge", "-q", "--ff-only", kept, cwd=moved)
    assert history(moved) == ["a", "first"] and (moved / ".env").read_text() == "KEY=canary\n"


def test_a_held_file_among_them_does_not_pass_for_the_users(ws):
    (ws / ".vscode").mkdir()
    script = "git switch -qc b; echo x > .vscode/tasks.json; git add .vscode; git commit -qm b"
    moved, _ = run_and_move(ws, script)
    assert history(moved, "b") == ["b", "first"]
    assert "held for review" in sh("git restore .vscode", workspace=moved).warnings[0]


def test_what_cannot_follow_arrives_once_it_is_moved_back(cli, ws):
    (ws / ".git/index.lock").touch()
    moved, said = run_and_move(ws, COMMIT)
    assert f"move back {ws}, and run `jail apply`" in said
    moved.rename(ws)
    (ws / ".git/index.lock").unlink()
    assert cli("apply", "--yes").returncode == 0 and history(ws) == ["a", "first"]


def test_a_linked_worktrees_commits_follow_its_repository(ws, tmp_path):
    git("worktree", "add", "-q", tmp_path / "tree")
    moved, said = run_and_move(tmp_path / "tree", COMMIT, moving=ws)
    assert "was moved" in said and history(moved, "tree") == ["a", "first"]


def test_its_last_held_edits_can_be_reviewed_once_it_is_moved_back(cli, ws):
    (ws / ".vscode").mkdir()
    moved, _ = run_and_move(ws, "echo edit > .vscode/tasks.json; git config alias.x status")
    moved.rename(ws)
    assert {"+edit", "+alias.x = status"} <= set(map(str.strip, cli("diff").stdout.splitlines()))


def test_a_stage_keeps_its_commits_until_it_is_moved_back(cli, ws, tmp_path):
    with jail.Jail("dev", stage=True) as box:
        ws.rename(moved := tmp_path / "moved")
        box.run(["sh", "-c", "git branch z $(git commit-tree -p @ -m z @^{tree})"], check=True)
    (stage,) = jail.stages()
    with pytest.raises(jail.StageError, match="move it back"):
        stage.apply()
    moved.rename(ws)
    assert cli("apply", "--yes").returncode == 0 and history(ws, "z") == ["z", "first"]


@pytest.mark.parametrize("moving", ["the workspace", "a grant"])
def test_nothing_that_the_command_plants_meanwhile_stays_unchecked(ws, tmp_path, moving):
    git("clone", "-q", ws, other := tmp_path / "other")
    git("init", "-q", "mine")
    (ws / ".idea").mkdir()
    script = "git init -q new; git -C new config core.fsmonitor x; mkdir .zed; touch .zed/a"
    options, away = ["--write", other], other if moving == "a grant" else None
    moved, _ = run_and_move(ws, script, options=options, moving=away)
    top = ws if away else moved
    assert not (top / "new/.git").exists() and not (top / ".zed").exists()
    assert all((top / name).is_dir() for name in (".git", "mine/.git", ".idea"))
    assert ((moved if away else other) / ".git").is_dir()


@pytest.mark.parametrize(
    ("action", "is_parent_granted"),
    [
        ("rm -rf project; git clone -q ../ws project", False),
        ("mv project old; mv sibling project", True),
        ("mv project old; mv sibling renamed", True),
        ("mv project old; git -C old worktree repair tree", False),
    ],
)
def test_what_the_user_does_meanwhile_is_left_alone(ws, tmp_path, action, is_parent_granted):
    on_host("mkdir .vscode; touch .vscode/a; git add .; git commit -qm editor")
    for name in ("project", "sibling"):
        git("clone", "-q", ws, (parent := tmp_path / "parent") / name)
    git("worktree", "add", "-q", "tree", cwd=parent / "project")
    command = [*JAIL, "run", "-p", "dev", *["--write", parent] * is_parent_granted]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [*command, "sh", "-c", "echo; cat"], cwd=parent / "project", **pipes
    ) as p:
        p.stdout.readline()
        p.send_signal(signal.SIGSTOP)
        try:
            on_host(f"cd {parent}; {action}")
        finally:
            p.send_signal(signal.SIGCONT)
        assert b"was moved or removed" in p.communicate()[1]
    assert list(parent.rglob("*held-by-jail*")) == []


def test_a_command_that_is_refused_gets_no_blame(ws, tmp_path):
    with jail.Jail("dev") as box:
        box.run(["true"])
        assert eventually(lambda: not os.listdir(writers.directory(places.state_dir())))
        ws.rename(moved := tmp_path / "moved")
        git("clone", "-q", moved, moved / "mine")
        with pytest.raises(jail.JailError, match="was moved"):
            box.run(["true"])
    assert (moved / "mine/.git").is_dir()
