"""Staging beside a busy host, and with awkward content."""

import os
import signal
import time

import pytest
from support import sh

import jail
from jail.stage import applying, patch, store


def staged(script):
    return jail.Stage(sh(script, stage=True).stage)


def test_a_directory_that_the_host_moved_in_during_the_run_is_kept(ws):
    (ws / "old").mkdir()
    (ws / "work/deep").mkdir(parents=True)
    (ws / "work/deep/thesis").write_text("mine")
    time.sleep(0.02)
    with jail.Jail("dev", stage=True) as j:
        j.run(["rmdir", "old"])
        (ws / "work").rename(ws / "old/work")
    assert jail.Stage(j.stage).apply().left
    assert (ws / "old/work/deep/thesis").read_text() == "mine"


def test_the_mode_that_the_host_gave_a_directory_is_kept(ws):
    for name in ("during", "after"):
        (ws / name).mkdir(0o755)
    time.sleep(0.02)
    with jail.Jail("dev", stage=True) as j:
        j.run(["touch", "during/new", "after/new"])
        (ws / "during").chmod(0o700)
    (ws / "after").chmod(0o700)
    jail.Stage(j.stage).apply()
    for name in ("during", "after"):
        assert (ws / name).stat().st_mode & 0o777 == 0o700 and (ws / name / "new").exists()


def test_a_touched_file_that_the_host_deleted_stays_deleted(ws):
    stage = staged("touch README.md new")
    (ws / "README.md").unlink()
    stage.apply()
    assert os.listdir(ws) == ["new"]


@pytest.mark.parametrize("edit", ["echo jail > z", "rm z"])
def test_a_file_that_the_host_saves_during_apply_is_kept(ws, monkeypatch, edit):
    def slowly(trees, change, *rest):
        if change.path == "a":
            (ws / "z").write_text("the host's")
        one(trees, change, *rest)

    (ws / "z").write_text("old")
    stage, one = staged(f"touch a; {edit}"), applying._one
    monkeypatch.setattr(applying, "_one", slowly)
    assert [why for _, why in stage.apply().left] == [applying.CONFLICT]
    assert (ws / "z").read_text() == "the host's"


def test_links_do_not_hide_what_the_host_would_execute(ws):
    (ws / "env.sh").touch()
    (ws / ".envrc").symlink_to("env.sh")
    stage = staged("""
        echo x > env.sh; mkdir -p .git/x/.git; touch .git/x/.git/config; ln -s .git/x docs
    """)
    assert [c.path for c in stage.changes() if c.executed] == [
        ".git/x/.git/config",
        "docs",
        "env.sh",
    ]


def test_holes_stay_holes(ws):
    staged("echo a > f; truncate -s 50M f; echo b >> f; truncate -s 99M f").apply()
    assert (ws / "f").stat().st_blocks < 2000 and (ws / "f").stat().st_size == 99 << 20
    with open(ws / "f", "rb") as file:
        assert os.pread(file.fileno(), 3, 0) == b"a\n\0"
        assert os.pread(file.fileno(), 4, (50 << 20) - 1) == b"\0b\n\0"


def test_unreadable_files_are_opened_up_together(monkeypatch):
    saves, save = [], store.Stored.save
    monkeypatch.setattr(store.Stored, "save", lambda self: saves.append(save(self)))
    stage = staged("mkdir $(seq 50); for d in $(seq 50); do touch $d/f; done; chmod 0 */f */")
    assert len(saves) < 10 and [change.mode for change in stage.changes()] == [0] * 100


def test_a_diff_that_is_hard_to_find_is_coarse_and_not_slow(ws, monkeypatch):
    monkeypatch.setattr(patch, "_PATIENCE", 0.1, raising=False)
    (ws / "f").write_text("".join(f"{n}\n" for n in range(19_000)))
    stage, began = staged("sed -i '2~2s/$/x/' f"), time.process_time()
    lines = stage.diff().splitlines()
    assert time.process_time() - began < 3
    assert lines[2:5] == ["--- a/f", "+++ b/f", "@@ -1,19000 +1,19000 @@"]
    assert [line[1:] for line in lines[5:] if line[0] != "-"] == [
        f"{n}" + "x" * (n % 2) for n in range(19_000)
    ]


def test_a_stage_that_cannot_be_read_is_on_record():
    seen = []
    sh(f"mkdir -p {'d/' * 205}", stage=True, on_alert=seen.append)
    assert [(alert["action"], alert["outcome"]) for alert in seen] == [("stage", "unreadable")]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_worker_does_not_keep_the_stage_locked():
    with jail.Jail("dev", stage=True) as j:
        j.run(["touch", "new"])
        if (worker := os.fork()) == 0:
            time.sleep(60)
            os._exit(0)
    try:
        assert jail.Stage(j.stage).apply().applied
    finally:
        os.kill(worker, signal.SIGKILL)
        os.waitpid(worker, 0)


def test_apply_with_stdin_closed_asks_nobody(cli):
    staged("touch new")
    done = cli("apply", preexec_fn=lambda: os.close(0))
    assert done.returncode == 1 and "nobody to ask" in done.stderr


def test_another_name_for_a_file_is_no_conflict(ws, tmp_path):
    for name in ("a", "backed-up", "edited"):
        (ws / name).write_text("old")
    os.link(ws / "a", ws / "b")
    stage = staged("for f in a b backed-up edited; do echo jail > $f; done")
    for name in ("backed-up", "edited"):
        os.link(ws / name, tmp_path / name)
    (tmp_path / "edited").write_text("own")
    assert stage.apply(["a"]).left == []
    assert [change.path for change, _ in stage.apply().left] == ["edited"]
    assert (ws / "b").read_text() == "jail\n" and (tmp_path / "backed-up").read_text() == "old"
