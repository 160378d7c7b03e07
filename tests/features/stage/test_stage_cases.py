"""Staging beside a busy host, and with awkward content."""

import json
import os
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
from staging import unpack
from support import eventually, sh, tree

import jail
from jail.features.stage.api import patch
from jail.features.stage.storage import store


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


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.parametrize(
    ("host", "script"),
    [
        ("truncate -s 300M f1 f2", "touch f*; echo x >> f2"),
        (
            "truncate -s 4M $(seq 40)",
            "head -c 4M /dev/zero > f; for n in [0-9]*; do ln -f f $n; done",
        ),
        ("true", "head -c 4M /dev/urandom > f; for n in $(seq 40); do ln f $n; done"),
        ("true", "truncate -s 1G $(seq 150)"),
    ],
)
def test_work_is_bounded_by_the_data_in_the_files(ws, host, script):
    subprocess.run(["sh", "-c", f"{host}; touch .envrc"], check=True)
    with jail.Jail("dev", stage=True) as j:
        j.run(["sh", "-ec", f"{script}; echo x > .envrc; rm README.md"], check=True)
        before = bytes_read()
    stage = jail.Stage(j.stage)
    stage.diff()
    assert [change.path for change, _ in stage.apply().left] == [".envrc"]
    assert bytes_read() - before < 100 << 20
    assert sum({f.stat().st_ino: f.stat().st_blocks * 512 for f in ws.iterdir()}.values()) < 9 << 20


def test_a_change_far_into_a_sparse_file_is_seen(ws):
    subprocess.run(["truncate", "-s", "20M", "f"], check=True)
    stage = staged("printf x | dd of=f bs=1M seek=15 conv=notrunc")
    assert "Binary file f differs" in stage.diff()
    assert stage.apply().left == [] and (ws / "f").read_bytes().index(b"x") == 15 << 20


def test_a_text_file_with_many_names_is_shown_once():
    diff = staged("seq 9000 > a; ln a b; ln a c").diff()
    assert diff.count("+9000\n") == 1 and "File c is a hard link to a" in diff


def on_a_small_disk(path, script):
    """Runs a shell script that has a 2 MiB filesystem at `path`, and `jail` as a function."""
    path.mkdir(parents=True, exist_ok=True)
    start = (
        f"""mount -t tmpfs -o size=2m tmpfs {path}; jail() {{ {sys.executable} -m jail "$@"; }}"""
    )
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", f"{start}\n{script}"]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


def test_a_full_state_disk_is_named_and_discard_frees_it(ws, home, tmp_path):
    stage = staged("head -c 1M /dev/urandom > new")
    state = home / ".local/state/jail"
    facts = json.loads((path := state / f"stages/{stage.id}/stage.json").read_text())
    del facts["host"]  # As when the disk was full before the jail closed.
    path.write_text(json.dumps(facts))
    os.chmod(state / f"stages/{stage.id}/work/work", 0o700)
    state.rename(tmp_path / "state")
    done = on_a_small_disk(
        state,
        f"""cp -a {tmp_path}/state/. {state}; head -c 3M /dev/zero > {state}/filler 2> /dev/null
        jail diff --stat; jail apply --yes; jail discard --yes; ls {state}/stages""",
    )
    assert done.stdout == f"added   new\ndiscarded stage {stage.id}\n"
    assert "No space left" in done.stderr and "free space" in done.stderr
    assert "state directory" in done.stderr and os.listdir(ws) == ["README.md"]


def test_nothing_is_applied_if_what_it_replaces_cannot_be_kept(ws):
    (ws / "a").write_bytes(data := os.urandom(3 << 19))
    stage = staged("mv a b; echo new > c")
    # A limit on file size refuses the write at the same point as a full disk does.
    code = f"import jail; jail.Stage({stage.id!r}).apply()"
    limited = ["prlimit", f"--fsize={1 << 20}", sys.executable, "-c", code]
    assert "cannot keep" in subprocess.run(limited, capture_output=True, text=True).stderr
    assert sorted(os.listdir(ws)) == ["README.md", "a"]
    assert stage.apply().left == [] and (ws / "b").read_bytes() == data


def test_a_large_workspace_is_learnt_while_the_jail_is_open(ws, home):
    for number in range(100):
        (ws / f"d{number}/deep/er").mkdir(parents=True)
        (ws / f"d{number}/deep/er/file").write_text("old")
    time.sleep(0.02)
    with jail.Jail("dev", stage=True) as j:
        folder = home / ".local/state/jail/stages" / j.stage
        assert len(json.loads((folder / "stage.json").read_text())["directories"]) < 60
        assert eventually((folder / "directories.json").exists)
        j.run(["sh", "-c", "echo jail > d7/deep/er/file"])
        for directory in ("d7", "d7/deep", "d7/deep/er"):
            (ws / directory / "other").write_text("host")
    assert jail.Stage(j.stage).apply().left == []


def test_a_stage_that_the_first_release_stored_opens_whole_and_applies(ws, home):
    folder = home / ".local/state/jail/stages/0123456789ab"
    unpack(
        Path(__file__).parents[2] / "samples/stage-v1.tar.gz", {"workspace": ws, "stage": folder}
    )
    facts = json.loads((folder / "stage.json").read_text())
    assert facts["version"] == 1
    # No archive can restore an inode or a ctime, so the sample's are moved to this copy.
    facts.update(workspace=str(ws), began_ns=time.time_ns())
    for path, mark in facts["host"].items():
        if stat.S_ISREG((found := os.lstat(path)).st_mode):
            mark[1], mark[3], mark[5] = found.st_ctime_ns, found.st_ino, found.st_mtime_ns
    (folder / "stage.json").write_text(json.dumps(facts))
    (ws / "conflict").write_text("the host's")
    (ws / "kept/.jail-apply-0123456789ab").write_text("from an apply that was killed")
    (stage,) = jail.stages(ws)
    assert stage.agent_id == "sample" and "+new\n" in stage.diff()
    assert [change.path for change, _ in stage.apply().left] == [".envrc", "conflict"]
    assert (ws / "shut").stat().st_mode & 0o777 == 0 and (ws / "tool").stat().st_mode & 0o100
    (ws / "shut").chmod(0o600)
    assert {path: content for path, (_, content) in tree(ws).items()} == {
        "README.md": b"TODO: write\n",
        "conflict": b"the host's",
        "edited": b"old edited\nnew\n",
        "kept": None,
        "kept/arrived": b"old moved\n",
        "kept/same": b"old kept/same\n",
        "kind": None,
        "link": "edited",
        "replaced": None,
        "replaced/new": b"new\n",
        "shut": b"secret\n",
        "tool": b"old tool\n",
    }


def test_an_edit_just_after_a_spare_jail_is_taken_is_a_conflict(ws):
    with jail.Jail("dev", stage=True) as j:
        j.run(["sh", "-c", "echo jail > README.md"])
        j._link.hand_over(j._link.asked)
        (ws / "README.md").write_text("the host's")
    assert jail.Stage(j.stage).apply().left and (ws / "README.md").read_text() == "the host's"


def test_a_partial_apply_says_that_more_waits(ws, cli):
    staged("mkdir .vscode; touch a b .vscode/tasks.json")
    assert "still has more" in cli("apply", "--yes", "a").stdout
    assert "still has more" not in cli("apply", "--yes", ".", ".vscode").stdout
    assert (ws / ".vscode/tasks.json").exists() and jail.stages() == []


def test_an_empty_list_of_paths_applies_nothing(ws):
    stage = staged("touch new")
    assert stage.apply([]).applied == [] and not (ws / "new").exists()
    assert [change.path for change in stage.apply().applied] == ["new"]
