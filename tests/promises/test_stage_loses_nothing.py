"""Promise 16, beside a busy host: `apply` destroys no content that exists nowhere else."""

import os
import time

import pytest
from staging import on_host, staged
from support import tree

TEXT = "".join(f"line {number} of the only copy\n" for number in range(20))


@pytest.mark.parametrize("when", ["during", "after"])
@pytest.mark.parametrize("swapped", ["ws", "ws/src", "ws/src/deep"])
def test_a_swapped_directory_is_a_conflict(tmp_path, ws, swapped, when):
    older = tmp_path / "older"
    for top in (older, ws):
        (top / "src/deep").mkdir(parents=True)
        for name in ("edited", "deleted"):
            (top / "src/deep" / name).write_text(top.name)
    time.sleep(0.02)
    swap = f"""cd {tmp_path}; mv {swapped} aside; mv older{swapped[2:]} {swapped}
        touch {swapped}/hides-the-move"""
    script = "cd src/deep; echo jail > edited; rm deleted; touch added"
    stage = staged(script, **{when: swap})
    before = tree(ws)
    assert [change.conflict for change in stage.changes()] == [True] * 3
    assert stage.apply().applied == [] and tree(ws) == before


def test_ordinary_edits_of_other_files_are_no_conflict(ws):
    on_host("mkdir -p src/deep; echo old | tee src/deep/mine src/deep/theirs src/theirs theirs")
    saves = "for d in . src src/deep; do echo host > $d/tmp; mv $d/tmp $d/theirs; done"
    stage = staged("echo jail > src/deep/mine; touch src/new", saves)
    on_host(saves)
    assert stage.apply().left == [] and (ws / "src/deep/mine").read_text() == "jail\n"


def test_a_reboot_that_renumbers_devices_is_no_conflict(ws, monkeypatch):
    class Renumbered:
        def __init__(self, found):
            self._found, self.st_dev = found, found.st_dev + 1

        def __getattr__(self, name):
            return getattr(self._found, name)

    on_host("mkdir src; echo old > src/file")
    stage, lstat = staged("echo jail > src/file"), os.lstat
    monkeypatch.setattr(os, "lstat", lambda *args, **more: Renumbered(lstat(*args, **more)))
    assert stage.apply().left == [] and (ws / "src/file").read_text() == "jail\n"


MOVES = {
    "moved": "mv d/a {new}",
    "moved and edited": "mv d/a {new}; sed -i '1d; $s/copy/one/' {new}",
    "copied and overwritten": "cp d/a {new}; echo other > d/a",
    "compressed": "gzip < d/a > {new}; rm d/a",
    "made a directory": "mv d/a {new}; mkdir d/a; touch d/a/x",
    "moved along a chain": "mv README.md keep; mv d/a README.md; mv README.md {new}; mv keep d/a",
}


@pytest.mark.parametrize("why", ["conflict", "executed", "not selected"])
@pytest.mark.parametrize("move", MOVES)
def test_content_stays_while_its_new_home_is_left_out(ws, move, why):
    (ws / "d").mkdir()
    (ws / "d/a").write_text(TEXT)
    on_host("echo unrelated > d/edited")
    new = ".envrc" if why == "executed" else "b"
    stage = staged(MOVES[move].format(new=new) + "; echo jail > d/edited")
    if why == "conflict":
        (ws / new).write_text("the host's")
    done = stage.apply(["d", "README.md"][: 1 + ("chain" in move)] if why == "not selected" else [])
    assert (ws / "d/a").read_text() == TEXT and (ws / "d/edited").read_text() == "jail\n"
    assert any(change.path == "d/a" and new in reason for change, reason in done.left)
    if why != "conflict":
        assert stage.apply([new, "d/a"]).left == []


@pytest.mark.parametrize(
    "script",
    [
        "mv d e",
        "mv d e; echo rewritten > e/a",
        "mv d/a t; mv d/b d/a; mv t d/b; mkdir e; touch e/a",
    ],
)
def test_moved_directories_and_swapped_names_lose_nothing(ws, script):
    on_host("mkdir d; echo one > d/a; echo two > d/b")
    stage = staged(script)
    on_host("mkdir e; echo host > e/a; echo more >> d/b")
    stage.apply()
    stage.discard()
    assert (ws / "d/a").read_text() == "one\n"


def test_an_unrelated_deletion_is_not_held_back(ws):
    stage = staged("rm README.md; echo 'use flake' > .envrc")
    assert [change.path for change in stage.apply().applied] == ["README.md"]


def test_a_deletion_that_is_held_on_a_guess_can_be_named(cli, ws):
    stage = staged("rm README.md; echo other | gzip > logs.gz", "touch logs.gz")
    done = cli("apply", "--yes")
    assert done.returncode == 1 and "name this path" in done.stderr
    assert stage.apply(["README.md"]).left == [] and not (ws / "README.md").exists()


def test_a_conflict_that_arises_at_the_question_holds_back_the_deletion(ws):
    staged("mv README.md b").apply(confirm=lambda _: (ws / "b").write_text("the host's"))
    assert (ws / "README.md").exists() and (ws / "b").read_text() == "the host's"


def test_a_file_that_the_host_is_writing_waits(ws):
    stage = staged("echo jail > README.md")
    with open(ws / "README.md", "a"):
        ((_, why),) = stage.apply().left
    assert "open for writing" in why and stage.apply().left == []
