"""Going on in a stage: what the next jail sees, what conflicts, and what it must refuse."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from staging import GIT, on_host, staged, unpack
from support import JAIL, eventually, git, make_repository

import jail
from jail import places
from jail.features.stage.storage import store, usage


def resumed(script, during="true", after="true", **options):
    with jail.Jail("dev", resume="last", **options) as j:
        on_host(during)
        output = j.run(["sh", "-ec", GIT + script], check=True, text=True).stdout
    on_host(after)
    return output


def conflicts(stage):
    return {change.path for change in jail.Stage(stage.id).changes() if change.conflict}


def test_the_command_line_goes_on_where_the_message_says(ws, cli):
    first = cli("run", "-p", "dev", "--stage", "--", "sh", "-c", "echo 1 > a; rm README.md")
    hint = first.stderr.split("`")[-2].split()
    second = cli("run", "-p", "dev", *hint, "--", "sh", "-c", "echo 2 >> a; ls")
    assert second.stdout == "a\n" and hint[1] in second.stderr
    assert cli("start", "--name", "day", "-p", "dev", "--resume", "last").returncode == 0
    try:
        assert "in use" in cli("run", "--resume", "last", "--", "true").stderr
        cli("exec", "day", "--", "sh", "-c", "echo 3 >> a")
    finally:
        assert f"staged as {hint[1]}" in cli("stop", "day").stderr
    assert os.listdir(ws) == ["README.md"] and cli("apply", "--yes").returncode == 0
    assert os.listdir(ws) == ["a"] and (ws / "a").read_text() == "1\n2\n3\n"


def test_what_cannot_be_resumed_is_refused_and_kept(ws, tmp_path):
    with pytest.raises(jail.StageError, match="no stage to resume"):
        jail.Jail("dev", resume="last")
    stage = staged("touch a")
    (tmp_path / "other").mkdir()
    with pytest.raises(jail.StageError, match=f"-w {ws}"):
        jail.Jail("dev", tmp_path / "other", resume=stage.id)
    with pytest.raises(jail.ProfileError, match="not a Pool"):
        jail.Pool("dev", resume=stage.id)
    with pytest.raises(jail.ProfileError, match="resume="):
        jail.Jail("dev", stage=stage.id)
    for bad in (True, "", "../x"):
        with pytest.raises(jail.ProfileError, match="resume"):
            jail.Jail("dev", resume=bad)
    assert jail.run(["ls", "a"], "dev", resume=stage.id, check=True).stage == stage.id


def test_an_edit_conflicts_only_if_the_jail_worked_without_it(ws):
    times = ("before", "in1", "between", "in2", "after")
    early, late = [f"early-{when}" for when in times], [f"late-{when}" for when in times]
    on_host(f"touch {' '.join(early + late)} gone; echo h >> early-before; echo h >> late-before")

    def edit(when):
        return f"echo h >> early-{when}; echo h >> late-{when}"

    stage = staged(f"echo 1 | tee -a gone both {' '.join(early)}", edit("in1"), edit("between"))
    on_host("touch both")
    resumed(f"echo 2 | tee -a {' '.join(late)}", edit("in2") + "; rm gone", edit("after"))
    expected = {*early[1:], "late-after", "gone", "both"}
    assert conflicts(stage) == expected
    resumed("true")
    assert conflicts(stage) == expected
    on_host("rm both")
    assert conflicts(stage) == expected - {"both"}
    stage.apply()
    assert (ws / "late-between").read_text() == "h\n2\n"
    assert (ws / "early-between").read_text() == "h\n"


def test_a_directory_swapped_between_runs_conflicts_with_the_first_alone(ws):
    on_host("mkdir d e; touch d/a d/b e/b; echo other > e/a")
    stage = staged("echo 1 > d/a", after="mv d old; mv e d")
    resumed("echo 2 > d/b")
    assert conflicts(stage) == {"d/a"}


def test_after_a_partial_apply_the_jail_sees_the_hosts_later_edits(ws):
    stage = staged("echo 1 > a; echo 1 > b; rm README.md")
    stage.apply(["a", "README.md"])
    on_host("echo host >> a; echo back > README.md")
    assert resumed("echo 2 >> a; cat a b README.md") == "1\nhost\n2\n1\nback\n"
    assert stage.apply().left == []


def test_a_look_with_git_does_not_hide_the_hosts_next_commit(ws):
    make_repository(ws)
    stage = staged("touch README.md .git/index.lock; rm .git/index.lock; git status; echo 1 > a")
    on_host("echo h > h; git add h; git commit -m host")
    resumed("git add a; git commit -m one; touch .git/index.lock")
    resumed("echo 2 >> a; git commit -am two", during="git status")
    assert stage.apply().left == []
    assert git("log", "--format=%s").split() == ["two", "one", "host", "first"]
    assert git("status", "--porcelain") == ""


def test_a_killed_jails_stage_goes_on(ws):
    script = "echo 1 > a; echo 1 > README.md; echo; read -r _"
    command = [*JAIL, "run", "-p", "dev", "--stage", "--", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as killed:
        killed.stdout.readline()
        assert usage.of(jail.stages()[0]._stored).in_use
        killed.send_signal(signal.SIGKILL)
    on_host("echo host > README.md")
    assert resumed("cat a") == "1\n"
    (stage,) = jail.stages()
    assert conflicts(stage) == {"README.md"}
    used = usage.of(stage._stored)
    assert used.size > 0 and not used.in_use


def test_an_apply_that_was_killed_is_taken_back_first(ws):
    stage = staged("echo 1 > README.md; echo 1 > a")
    dies = "import os, jail; from jail.features.stage.storage.transaction import Transaction; "
    dies += "Transaction.commit = lambda _: os._exit(9)"
    done = subprocess.run([sys.executable, "-c", f"{dies}; jail.stages()[0].apply()"])
    assert done.returncode == 9 and (ws / "a").exists()
    assert resumed("ls -A") == "README.md\na\n"
    assert os.listdir(ws) == ["README.md"] and stage.apply().left == []


def test_modes_that_review_opened_up_come_back(ws):
    stage = staged("mkdir d; echo 1 > d/f; chmod 0 d/f; chmod 100 d")
    stage.diff()
    assert resumed("stat -c %a d d/f; chmod 700 d; chmod 640 d/f") == "100\n0\n"
    assert [change.mode for change in stage.changes()] == [0o700, 0o640]


def test_a_stage_of_the_first_release_goes_on_after_a_restart(ws, home):
    folder = home / ".local/state/jail/stages/0123456789ab"
    sample = Path(__file__).parents[2] / "samples/stage-v1.tar.gz"
    unpack(sample, {"workspace": ws, "stage": folder})
    facts = json.loads((folder / "stage.json").read_text())
    (folder / "stage.json").write_text(json.dumps(facts | {"workspace": str(ws), "began_ns": 1}))
    result = jail.run(["sh", "-c", "cat edited | tee copy"], "dev", resume="last", text=True)
    assert result.stdout == "old edited\nnew\n" and "restarted" in str(result.warnings)
    stage = jail.Stage(result.stage)
    assert "edited" in conflicts(stage) and stage.created.year == 1970
    assert stage.apply(["copy"]).applied


@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        ("rm d/key", "deleted d/key"),
        ("rm -r d; mkdir d", "deleted d/key"),
        ("ln -sf ../README.md d/key", "replaced d/key with a link"),
        ("rm -r d; ln -s /etc d", "replaced d with a link"),
        ("rm d/key; mkdir d/key", "replaced d/key with a directory"),
        ("echo >> d/key; ln d/key other", "given d/key a second name"),
    ],
)
def test_a_cover_that_has_no_place_stops_the_start(ws, plant, cause):
    on_host("mkdir d; echo secret > d/key")
    stage = staged(plant)
    with pytest.raises(jail.StageError, match=cause):
        jail.Jail("dev", resume=stage.id, hide=["d/key"])
    assert resumed("echo on") == "on\n"


def test_covers_hold_on_staged_files_and_a_staged_repository_is_made_afresh(ws, cli):
    first = cli("run", "-p", "dev", "--stage", "--", "sh", "-c", "git init -q; echo 1 > .env")
    assert "staged as" in first.stderr and "alert" not in first.stderr
    on_host("echo secret > .env; echo secret > key")
    seen = resumed("cat .env key || true; git config core.pager evil", hide=["key"])
    assert "secret\n" not in seen
    (stage,) = jail.stages()
    assert resumed("cat key") == "secret\n"
    stage.apply()
    assert (ws / ".git/HEAD").exists() and "evil" not in git("config", "--list")
    assert [change.path for change in stage.changes() if change.executed] == [".git/config"]


@pytest.mark.parametrize("between", ["git gc -q", "git status", "git branch other"])
def test_the_hosts_housekeeping_between_two_commits_is_no_conflict(ws, between):
    make_repository(ws)
    stage = staged("echo 1 > a; git add a; git commit -m one", after=between)
    resumed("echo 2 >> a; git commit -am two")
    assert stage.apply().left == []
    assert git("log", "--format=%s").split() == ["two", "one", "first"]
    git("fsck", "--strict")


def test_a_commit_by_the_host_between_two_staged_ones_is_not_overwritten(ws):
    make_repository(ws)
    stage = staged("git commit --allow-empty -m one", after="git commit --allow-empty -m host")
    resumed("git commit --allow-empty -m two")
    assert "is kept as main-jail-" in stage.apply().warnings[0]
    assert git("log", "--format=%s").split() == ["host", "first"]
    assert git("log", "--format=%s", "--branches=main-jail-*").split() == ["two", "one", "first"]


def test_covers_are_checked_where_the_workspace_is_mounted_elsewhere(ws, profile):
    elsewhere = profile('[workspace]\nmount_at = "/project"')
    on_host("echo secret | tee key gone")
    stage = staged("echo staged >> key; rm gone")
    with pytest.raises(jail.StageError, match="deleted gone"):
        jail.Jail(elsewhere, resume=stage.id, hide=["gone"])
    assert jail.run(["cat", "key"], elsewhere, resume=stage.id, hide=["key"]).stdout == b""
    assert jail.run(["cat", "key"], elsewhere, resume=stage.id).stdout == b"secret\nstaged\n"


def test_a_staged_program_does_not_pass_for_an_allowed_one(ws):
    on_host("cp /bin/true tool")
    staged("touch a")
    jail.run(["./tool"], resume="last", allow_exec=["./tool"], check=True)
    resumed("cp /bin/false tool")
    with pytest.raises(jail.StageError, match="changed the program tool"):
        jail.Jail(resume="last", allow_exec=["./tool"])


def test_a_refusal_names_the_secret_that_is_in_the_way(ws):
    (ws / "src").mkdir()
    (ws / "src/a").touch()
    staged("mv src lib", after="echo KEY=canary > src/.env")
    with pytest.raises(jail.StageError, match=r"grants src/\.env, and the stage has deleted src"):
        resumed("true")
    (ws / "src/.env").unlink()
    resumed("test -e lib/a")


def test_a_pools_spare_is_not_the_latest_stage():
    with jail.Pool("dev", stage=True, size=1) as pool:
        stage = pool.run(["touch", "new"]).stage
        assert eventually(lambda: len(store.ids(places.state_dir())) == 2)
        assert [each.id for each in jail.stages()] == [stage]
        assert jail.run(["test", "-e", "new"], "dev", resume="last", check=True).stage == stage
