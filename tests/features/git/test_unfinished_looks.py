"""A command's work in git is kept until it has crossed, whatever the host does meanwhile."""

import json

import pytest
from staging import on_host
from support import git, make_repository, sh

import jail

pytestmark = pytest.mark.usefixtures("repository")
BRANCH = "git branch z $(git commit-tree -p @ -m z @^{tree})"


def stage_of(script, **options):
    return jail.Stage(sh(script, stage=True, check=True, **options).stage)


def has_arrived(top="."):
    return git("log", "--format=%s", "z", cwd=top).split() == ["z", "first"]


def test_a_stage_outlasts_the_hosts_lock(ws):
    (lock := ws / ".git/index.lock").touch()  # As while the user writes a commit message.
    stage = stage_of(f"{BRANCH}; touch new")
    assert sh("true", stage=True).stage is None
    assert stage.apply().left and (ws / "new").exists()
    lock.unlink()
    assert stage.apply().left == [] and has_arrived() and jail.stages() == []


@pytest.mark.parametrize("is_bare", [False, True])
def test_a_linked_worktrees_stage_has_its_branches(ws, tmp_path, is_bare):
    git("clone", "-q", *["--bare"] * is_bare, ws, main := tmp_path / "main")
    git("worktree", "add", "-q", tree := tmp_path / "tree", cwd=main)
    assert stage_of(BRANCH, workspace=tree).apply().left == [] and has_arrived(main)


@pytest.mark.parametrize("away", ["mv lib aside", "mv lib aside; git init -q lib"])
def test_a_stage_waits_for_a_repository_that_is_away(ws, away):
    (ws / "lib").mkdir()
    make_repository(ws / "lib")
    stage = stage_of(f"cd lib; {BRANCH}")
    on_host(away)
    for _ in range(2):
        assert stage.apply().left
        sh("true", resume=stage.id)
    on_host("rm -rf lib; mv aside lib")
    assert stage.apply().left == [] and has_arrived("lib") and jail.stages() == []


@pytest.mark.parametrize("resume", [False, True])
def test_a_stage_goes_on_with_a_copy_of_the_repository(resume):
    stage = stage_of(BRANCH)
    on_host("cp -a .git copy; rm -rf .git; mv copy .git")
    if resume:
        sh("git log z", resume=stage.id, check=True)
    assert stage.apply().left == [] and has_arrived()


@pytest.mark.parametrize("stage", [False, True])
def test_a_repository_that_has_stopped_borrowing_is_no_wreck(stage):
    done = sh(f"{BRANCH}; git repack -adq; rm .git/objects/info/alternates", stage=stage)
    if stage:
        jail.Stage(done.stage).apply()
    assert done.warnings == [] and has_arrived()


def test_a_stages_index_does_not_go_to_another_repository():
    stage = stage_of("git switch -qc z; echo 2 > README.md; git commit -qam z")
    on_host("mv .git ../aside; git init -q; git add .; git commit -qm other")
    assert any("not the repository that the stage began" in why for _, why in stage.apply().left)
    on_host("rm -rf .git; mv ../aside .git")
    assert stage.apply().left == [] and has_arrived() and git("status", "--short") == ""


def test_a_stage_keeps_a_rebase_that_may_not_cross(ws):
    rebase = r"""git -c sequence.editor="printf 'b\nexec true\n' >" rebase -qi --autostash HEAD"""
    stage = stage_of(f"echo edit > README.md; {rebase}")
    done = stage.apply()
    assert done.left and any("in a jail, with --resume" in each for each in done.warnings)
    (message := ws / ".git/MERGE_MSG").write_text("The user's own merge\n")
    assert stage.apply().left
    message.unlink()
    sh("git rebase --abort", resume=stage.id, check=True)
    assert stage.apply().left == [] and jail.stages() == []
    assert git("status", "-sb") == "## main\n M README.md\n"


def test_settings_wait_for_review_despite_the_hosts_lock(cli, ws):
    git("config", "extensions.worktreeConfig", "true")
    (lock := ws / ".git/index.lock").touch()
    sh("git config alias.a log; git config --worktree alias.b log", check=True)
    assert sh("git config --get-regexp alias").stdout == ""
    lock.unlink()
    shown = cli("diff").stdout
    assert "+alias.a = log" in shown and "+alias.b = log" in shown


def test_prune_says_that_commits_have_not_crossed(cli, ws):
    (ws / ".git/index.lock").touch()
    sh(BRANCH, check=True)
    assert cli("prune", "--older-than", "0").stdout.split().count("held") == 1


def test_apply_claims_nothing_for_a_granted_repository_that_is_away(cli, ws, tmp_path):
    git("clone", "-q", ws, other := tmp_path / "zz")
    (other / ".git/index.lock").touch()
    sh(f"cd {other}; {BRANCH}", write=[other], check=True)
    (other / ".git/index.lock").unlink()
    other.rename(tmp_path / "aside")
    done = cli("apply")
    assert "move it back" in done.stderr and "has arrived" not in done.stdout
    (tmp_path / "aside").rename(other)
    assert "has arrived" in cli("apply").stdout and has_arrived(other)


@pytest.fixture
def half_applied(ws, request):
    """A stage whose files have arrived, and whose commit has not."""
    on_host(r"mkdir old; touch old/a; printf '\0' > binary; git add .; git commit -qm more")
    edits = "rm -r old; mkdir new; echo 2 | tee README.md new/a >> binary"
    stage = stage_of(f"{edits}; git add -A; git commit -qm z")
    if is_locked := getattr(request, "param", None) == "locked":
        (ws / ".git/index.lock").touch()
    assert (
        len(stage.apply(None if is_locked else ["README.md", "old", "new", "binary"]).applied) == 6
    )
    (ws / ".git/index.lock").unlink(missing_ok=True)
    return stage


@pytest.mark.parametrize("half_applied", ["locked", "by path"], indirect=True)
@pytest.mark.parametrize("undos", [1, 2, 3])
def test_undoing_part_of_a_stage_gives_it_its_files_back(cli, half_applied, undos):
    for _ in range(undos):
        assert cli("undo", "--yes").returncode == 0
    assert half_applied.apply().left == [] and jail.stages() == []
    assert git("log", "-1", "--format=%s") == "z\n" and git("status", "--short") == ""


def test_a_second_undo_takes_them_out_again(cli, ws, half_applied):
    for _ in range(2):
        cli("undo", "--yes")
    on_host("echo mine > README.md; rm new/a")
    assert half_applied.apply().left == []
    assert git("status", "--short") == " M README.md\n D new/a\n"


def test_such_an_undo_waits_for_the_stages_jail(cli, ws, half_applied):
    with jail.Jail("dev", resume=half_applied.id):
        assert "close its jail" in cli("undo", "--yes").stderr and (ws / "new/a").exists()
    assert cli("undo", "--yes").returncode == 0 and not (ws / "new/a").exists()
    assert half_applied.apply().left == [] and git("status", "--short") == ""


def test_going_back_over_several_applies_leaves_no_conflict(cli, ws):
    stage = stage_of("echo 2 > new; git rm -q README.md; git add .; git commit -qm z")
    for path in ("new", "README.md"):
        stage.apply([path])
    first = min(each["id"] for each in json.loads(cli("checkpoints", "--json").stdout))
    assert cli("undo", "--yes", "--to", first).returncode == 0 and not (ws / "new").exists()
    assert stage.apply().left == [] and git("status", "--short") == ""


def test_a_file_does_not_return_to_a_directory_that_a_later_jail_made_anew(cli, ws):
    on_host("mkdir d; touch d/old; git add .; git commit -qm d")
    stage = stage_of("touch d/new other")
    stage.apply(["d"])
    sh("rm -r d; mkdir d; touch d/last", resume=stage.id, check=True)
    cli("undo", "--yes")
    assert stage.apply().left == [] and [each.name for each in (ws / "d").iterdir()] == ["last"]


@pytest.mark.parametrize("damaged", ["bases.json", "aside/*/uncontested.json"])
def test_a_damaged_stage_stops_no_undo(cli, ws, home, half_applied, damaged):
    next(home.glob(f".local/state/jail/stages/{half_applied.id}/{damaged}")).write_text("{")
    assert cli("undo", "--yes").returncode == 0 and git("status", "--short") == ""


def test_the_users_deletion_still_conflicts_after_a_resume_and_an_undo(cli, ws):
    stage = stage_of("echo 2 > README.md; touch other")
    (ws / "README.md").unlink()
    stage.apply(["README.md"], theirs=["README.md"])
    sh("true", resume=stage.id)
    cli("undo", "--yes")
    assert stage.apply().left and not (ws / "README.md").exists()


@pytest.mark.parametrize("is_edited_before", [False, True])
def test_the_users_own_edit_still_conflicts_after_such_an_undo(cli, ws, is_edited_before):
    stage = stage_of("echo 2 > README.md; touch other")
    if is_edited_before:
        (ws / "README.md").write_text("mine\n")
    stage.apply(["README.md"], theirs=["README.md"])
    cli("undo", "--yes")
    if not is_edited_before:
        (ws / "README.md").write_text("mine\n")
    assert [change.path for change, _ in stage.apply().left] == ["README.md"]
    assert (ws / "README.md").read_text() == "mine\n"


@pytest.mark.parametrize("todo", ["b", r"b\nexec true"])
def test_a_rebase_that_gives_way_to_the_users_merge_leaves_a_stash(ws, todo):
    editor = rf"printf '{todo}\n' >"
    with jail.Jail("dev") as box:
        if todo == "b":  # The other may not cross anyway.
            (ws / ".git/index.lock").touch()
        script = (
            f'echo edit > README.md; git -c sequence.editor="{editor}" rebase -qi --autostash @'
        )
        box.run(["sh", "-c", script], check=True)
        (ws / ".git/MERGE_MSG").write_text("The user's own merge\n")
        (ws / ".git/index.lock").unlink(missing_ok=True)
        assert any("git stash list" in each for each in box.run(["true"]).warnings)
    git("stash", "pop", "-q")
    assert (ws / "README.md").read_text() == "edit\n" and git("stash", "list") == ""


def test_a_rebase_that_the_user_finishes_leaves_none(ws):
    with jail.Jail("dev") as box:
        script = "echo edit > README.md; git -c sequence.editor='echo b >' rebase -qi --autostash @"
        box.run(["sh", "-c", script], check=True)
        git("rebase", "--continue")
        assert box.run(["true"]).warnings == []
    assert (ws / "README.md").read_text() == "edit\n" and git("stash", "list") == ""
