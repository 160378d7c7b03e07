"""Linked worktrees that a jail has made, moved and removed by either side."""

import errno
import os

import pytest
from staging import on_host, staged
from support import git, make_repository, sh

import jail
from jail.features.git.storage.private import PrivateRepository


@pytest.fixture(autouse=True)
def worktree(ws, home):
    (home / ".gitconfig").write_text("[user]\nname = Ada\nemail = ada@example.com\n")
    make_repository(ws)
    sh("git worktree add -q first -b topic", check=True)


def in_a_jail(script):
    assert sh(f"set -e; {script}", check=True).warnings == []


def listed():
    lines = git("worktree", "list", "--porcelain").splitlines()
    return [line.rpartition("/")[2] for line in lines if line.startswith(("worktree", "prunable"))]


@pytest.mark.parametrize(
    ("mover", "remover"), [(on_host, on_host), (in_a_jail, on_host), (in_a_jail, in_a_jail)]
)
def test_one_that_is_moved_deeper_works_on_both_sides(mover, remover):
    mover("mkdir below; git worktree move first below/second")
    for side in (in_a_jail, on_host):
        side('test "$(git -C below/second branch --show-current)" = topic')
        side("git worktree list | grep -q below/second")
    assert listed() == ["ws", "second"]
    remover("git worktree remove below/second")
    assert listed() == ["ws"]


def test_its_branch_can_be_deleted_with_it():
    in_a_jail("git worktree remove first; git branch -D topic")
    assert git("branch", "--list", "topic") == ""


def test_a_deletion_that_does_not_cross_is_reported(tmp_path):
    on_host(f"git worktree add -q {tmp_path}/beside -b mine")
    (warning,) = sh("git update-ref -d refs/heads/mine", check=True).warnings
    assert "mine is not deleted" in warning and git("branch", "--list", "mine")


def test_another_can_take_its_place():
    in_a_jail("git worktree move first second")
    in_a_jail("""git -C second commit -q --allow-empty -m new; git worktree remove second
    git worktree add -q second topic""")
    assert listed() == ["ws", "second"] and git("log", "-1", "--format=%s", "topic") == "new\n"


def test_its_branch_can_be_renamed():
    in_a_jail("git -C first branch -m renamed")
    assert git("branch", "--list", "topic") == "" and git("branch", "--list", "renamed")


def test_a_stage_can_move_it():
    script = "git worktree move first second; git -C second commit -q --allow-empty -m new"
    assert jail.Stage(sh(script, stage=True, check=True).stage).apply().left == []
    assert listed() == ["ws", "second"] and git("log", "-1", "--format=%s", "topic") == "new\n"


def test_a_stage_can_remove_it_and_its_branch():
    script = "git worktree remove first; git branch -D topic"
    assert jail.Stage(sh(script, stage=True, check=True).stage).apply().left == []
    assert listed() == ["ws"] and git("branch", "--list", "topic") == ""


@pytest.mark.parametrize("move", ["git worktree move mine moved", "mv mine moved"])
def test_a_stage_can_move_one_of_the_users(move):
    on_host("git worktree add -q mine -b mine; echo unsaved > mine/notes")
    script = f"{move}; git -C moved commit -q --allow-empty -m new"
    done = jail.Stage(sh(script, stage=True, check=True).stage).apply()
    assert (done.left, done.warnings) == ([], []) and listed() == ["ws", "first", "moved"]
    assert git("-C", "moved", "log", "-1", "--format=%s") == "new\n"
    assert git("-C", "moved", "status", "--porcelain") == "?? notes\n"


def test_a_move_that_is_applied_in_two_steps_arrives_whole():
    on_host("git worktree add -q mine -b mine")
    stage = jail.Stage(sh("git worktree move mine moved", stage=True, check=True).stage)
    first = stage.apply(["moved"])
    assert [change.path for change, _ in first.left] == ["moved/.git"] and first.warnings == []
    assert stage.apply().left == [] and listed() == ["ws", "first", "moved"]


def test_so_does_one_whose_deletion_goes_first():
    on_host("git worktree add -q mine -b mine")
    stage = jail.Stage(sh("git worktree move mine moved", stage=True, check=True).stage)
    assert stage.apply(["mine"]).left == [] and stage.apply().left == []
    assert listed() == ["ws", "first", "moved"]


@pytest.mark.parametrize("is_away", [False, True])
@pytest.mark.parametrize("place", ["mine", "../beside"])
def test_a_stage_cannot_take_over_one_that_it_has_not_moved(ws, place, is_away):
    on_host(f"git worktree add -q {place} -b mine; " + f"mv {place} ../away" * is_away)
    git_dir = ws / ".git/worktrees" / place.removeprefix("../")
    before = (git_dir / "gitdir").read_text()
    script = f"mkdir taken; echo gitdir: {git_dir} > taken/.git"
    stage = jail.Stage(sh(script, stage=True, check=True).stage)
    for _ in range(2):
        ((change, why),) = stage.apply().left
        assert change.path == "taken/.git" and f"it names {git_dir}" in why
    assert (git_dir / "gitdir").read_text() == before and not (ws / "taken/.git").exists()


def test_a_branch_that_stays_is_not_counted_as_deleted():
    on_host("git worktree add -q mine -b mine; git branch other")
    script = "git worktree remove mine; git branch -D mine other"
    done = jail.Stage(sh(script, stage=True, check=True).stage).apply()
    assert [change.path for change, _ in done.left] == [".git/refs/heads/mine"]
    assert ".git/refs/heads/other" in [change.path for change in done.applied]
    assert git("branch", "--list", "mine") and jail.stages() == []


@pytest.mark.parametrize(
    ("script", "afterwards", "is_back"),
    [
        ("git worktree remove mine", "true", True),
        ("git worktree remove mine", "git worktree prune", False),
        ("git worktree move mine moved", "true", False),
    ],
)
def test_undo_brings_back_a_pointer_only_if_git_still_names_it(
    ws, cli, script, afterwards, is_back
):
    on_host("git worktree add -q mine -b mine")
    jail.Stage(sh(script, stage=True, check=True).stage).apply()
    on_host(afterwards)
    done = cli("undo", "--yes")
    assert (ws / "mine/README.md").exists() and (ws / "mine/.git").exists() == is_back
    assert ("only its files come back" in done.stderr) != is_back


def test_a_stage_can_move_one_and_add_another_in_its_place():
    on_host("git worktree add -q mine -b mine")
    script = "git worktree move mine old; git worktree add -q mine -b fresh"
    done = jail.Stage(sh(script, stage=True, check=True).stage).apply()
    assert (done.left, done.warnings) == ([], [])
    for top, branch in (("old", "mine"), ("mine", "fresh")):
        assert git("-C", top, "status", "-sb") == f"## {branch}\n"


def test_a_pointer_stays_while_its_replacement_is_left_out(ws):
    on_host("git worktree add -q mine -b mine")
    script = "git worktree move mine old; git worktree add -q mine -b fresh"
    stage = jail.Stage(sh(script, stage=True, check=True).stage)
    stage.apply(["mine"])
    assert git("-C", "mine", "branch", "--show-current") == "mine\n"
    assert stage.apply().left == [] and git("-C", "mine", "branch", "--show-current") == "fresh\n"


def test_a_refused_pointer_does_not_have_commits_reported_as_left_out():
    script = "git commit -qm staged --allow-empty; mkdir x; echo gitdir: /nowhere > x/.git"
    assert [change.path for change, _ in staged(script).apply().left] == ["x/.git"]
    assert "staged" in git("log", "--oneline")


@pytest.mark.parametrize("mending", ["rm x/.git", "rm x/.git; git init -q x"])
def test_a_refused_pointer_can_be_mended_in_the_resumed_stage(ws, mending):
    stage = staged("mkdir x; touch x/a; echo gitdir: /nowhere > x/.git")
    assert [change.path for change, _ in stage.apply().left] == ["x/.git"]
    sh(f"{mending}; touch x/b", resume=stage.id, check=True)
    assert stage.apply().left == [] and (ws / "x/a").exists() and not jail.stages()
    assert (ws / "x/.git").is_dir() == ("init" in mending)


def test_a_new_repository_arrives_on_a_second_try(monkeypatch):
    def no_room(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    stage = staged("git init -q x; git -C x commit -qm inner --allow-empty")
    with monkeypatch.context() as patch:
        patch.setattr(PrivateRepository, "adopt", no_room)
        assert [change.path for change, _ in stage.apply().left] == ["x/.git"]
    assert stage.apply().left == [] and "inner" in git("-C", "x", "log")
