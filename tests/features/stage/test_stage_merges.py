"""Edits by both sides to one file."""

import subprocess

import pytest
from staging import on_host, staged
from support import git, make_repository

import jail

FIRST, LAST = "sed -i '1s/.*/jail/' a", "sed -i '$s/.*/host/' a"
MERGED = "jail\n2\n3\n4\n5\n6\n7\n8\nhost\n"


@pytest.fixture(autouse=True)
def file():
    on_host("seq 9 > a")


@pytest.mark.parametrize("when", ["during", "after"])
def test_distant_edits_merge_without_a_repository(ws, cli, when):
    stage = staged(FIRST, **{when: f"{LAST}; chmod 755 a"})
    ((change,), shown) = stage.changes(), stage.diff()
    assert change.merged and not change.conflict and "+jail" in shown and "-host" not in shown
    subprocess.run(
        ["git", "apply", "--check"], input=cli("diff", "--patch").stdout.encode(), check=True
    )
    assert stage.apply().left == [] and (ws / "a").read_text() == MERGED
    assert (ws / "a").stat().st_mode & 0o777 == 0o755


@pytest.mark.parametrize("is_committed", [False, True])
def test_edits_in_the_same_instant_merge_from_the_first_commit(ws, is_committed):
    make_repository(ws)
    script = f"{FIRST}; echo; read x"
    with jail.Jail("dev", stage=True) as j, j.spawn(["sh", "-c", script]) as process:
        process.stdout.readline()
        on_host(LAST + "; git commit -qam host" * is_committed)
    assert jail.Stage(j.stage).apply().left == [] and (ws / "a").read_text() == MERGED


def test_a_merge_survives_resuming(ws):
    stage = staged(FIRST, after=LAST)
    jail.run(["touch", "b"], "dev", resume=stage.id, check=True)
    assert stage.apply().left == [] and (ws / "a").read_text() == MERGED


@pytest.mark.parametrize("edit", ["sed -i '1s/.*/host/' a", "printf '\\0' >> a"])
def test_overlapping_or_binary_edits_wait_for_theirs(ws, cli, edit):
    staged(f"{FIRST}; touch b", after=edit)
    mine = (ws / "a").read_bytes()
    done = cli("apply", "--yes")
    assert done.returncode == 1 and "--theirs" in done.stderr and (ws / "a").read_bytes() == mine
    assert cli("apply", "--yes", "--theirs", "missing").returncode == 125
    assert cli("apply", "--yes", "--theirs", "a").returncode == 0
    assert (ws / "a").read_text().startswith("jail") and jail.stages() == []
    assert cli("undo", "--yes").returncode == 0 and (ws / "a").read_bytes() == mine


def test_a_patch_applies_in_a_linked_worktree_with_sha256(ws, cli, tmp_path, monkeypatch):
    on_host("git init -q --object-format=sha256; git add a; git commit -qm a")
    git("worktree", "add", "-q", linked := tmp_path / "linked")
    monkeypatch.chdir(linked)
    staged("printf 'b\\0' > a")
    subprocess.run(["git", "apply"], input=cli("diff", "--patch").stdout.encode(), check=True)
    assert (linked / "a").read_bytes() == b"b\0"


def test_another_mode_for_a_directory_of_hooks_is_held(ws):
    on_host("mkdir .husky; touch .husky/pre-commit; chmod 755 .husky/pre-commit")
    done = staged("chmod 644 .husky/pre-commit; chmod 600 .husky").apply()
    assert done.applied == [] and len(done.left) == 2


def test_a_grant_above_a_staged_workspace_cannot_move_it(ws, tmp_path):
    (project := tmp_path / "code/org/project").mkdir(parents=True)
    move = ["mv", project.parent, tmp_path / "code/old"]
    assert jail.run(move, "dev", project, stage=True, write=[tmp_path / "code"]).exit_code == 1
    assert jail.run(move, "dev", ws, stage=True, write=[tmp_path / "code"]).exit_code == 0
