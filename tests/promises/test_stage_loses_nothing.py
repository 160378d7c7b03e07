"""Promise 16, beside a busy host: `apply` destroys no content that exists nowhere else."""

import os
import subprocess
import time

import pytest
from staging import on_host, staged
from support import JAIL, eventually, tree

import jail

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
def test_undo_has_whatever_apply_replaced_or_deleted(ws, cli, move, why):
    (ws / "d").mkdir()
    (ws / "d/a").write_text(TEXT)
    new = ".envrc" if why == "executed" else "b"
    stage = staged(MOVES[move].format(new=new) + "; echo jail > d/new")
    if why == "conflict":
        (ws / new).write_text("the host's")
    before = tree(ws)
    stage.apply(["d"] if why == "not selected" else None)
    stage.discard()
    assert (ws / "d/new").exists() and cli("undo", "--yes").returncode == 0
    assert tree(ws) == before


def test_undo_has_large_and_ignored_files_too(ws, cli):
    on_host("git init -q; echo '*' > .gitignore; echo only copy > log; truncate -s 100M log")
    staged("rm log").apply()
    assert not (ws / "log").exists() and cli("undo", "--yes").returncode == 0
    with open(ws / "log", "rb") as file:
        assert (file.read(10), file.seek(0, os.SEEK_END)) == (b"only copy\n", 100 << 20)


@pytest.mark.parametrize("when", ["during", "after"])
def test_a_file_that_the_host_deleted_does_not_come_back(ws, when):
    stage = staged("echo jail >> README.md", **{when: "rm README.md"})
    assert stage.apply().applied == [] and not (ws / "README.md").exists()
    assert stage.apply(theirs=["README.md"]).left == [] and (ws / "README.md").exists()


def test_nor_does_it_after_a_kill(ws):
    command = [*JAIL, "run", "-p", "dev", "--stage", "sh", "-c", "echo > README.md; echo; read x"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
    on_host("rm README.md")
    (stage,) = jail.stages()
    assert eventually(lambda: stage.changes()[0].conflict)


def test_a_file_that_the_host_is_writing_waits(ws):
    stage = staged("echo jail > README.md")
    with open(ws / "README.md", "a"):
        ((_, why),) = stage.apply().left
    assert "open for writing" in why and stage.apply().left == []
