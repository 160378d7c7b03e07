"""Promise 16: a staged workspace does not change until a person applies the stage."""

import os
import random
import shutil
import stat
import subprocess
import sys

import pytest
from support import OTHER_HOST, lacking, make_repository, sh, tree

import jail


def staged(script, **more):
    result = sh(script, stage=True, **more)
    assert result.stage, result
    return jail.Stage(result.stage)


def listed(stage):
    return [(change.action, change.path) for change in stage.changes()]


def test_deleting_everything_leaves_the_workspace_untouched(cli, ws):
    (ws / "src").mkdir()
    (ws / "src/main.c").write_text("int main;")
    make_repository(ws)
    before = tree(ws)
    assert cli("run", "-p", "dev", "--stage", "--", "sh", "-c", "rm -rf ./*").returncode == 0
    assert tree(ws) == before
    assert cli("diff").stdout == "deleted README.md\ndeleted src/main.c\ndeleted src/\n"
    assert cli("apply").returncode == cli("apply", input="n\n").returncode == 1
    assert tree(ws) == before and str(ws) in cli("stages").stdout
    assert cli("apply", input="y\n").returncode == 0
    assert os.listdir(ws) == [".git"] and jail.stages() == []


def test_an_empty_stage_removes_itself_and_discard_removes_the_rest(cli, home):
    assert sh("true", stage=True).stage is None
    assert sh("touch README.md a; rm a", stage=True).stage is None
    staged("mkdir -p a/b; touch a/b/c; chmod 0 a/b/c a/b a")
    assert cli("discard").returncode == 0 and cli("diff").returncode == 125
    assert os.listdir(home / ".local/state/jail/stages") == []


def test_the_diff_covers_every_kind_and_stays_text(ws):
    for name in ("dir/old", "dir/same", "binary", "tool"):
        (ws / name).parent.mkdir(exist_ok=True)
        (ws / name).write_text("x\0")
    diff = staged(r"""
        printf 'new\033[2J' >> README.md; echo >> binary; chmod 755 tool; ln -s /etc/passwd link
        rm -r dir; mkdir dir; printf 'x\0' > dir/same; touch "$(printf 'a\nb')"
    """).diff()
    for expected in (
        "+new\\x1b[2J\n\\ No newline",
        "Binary file binary",
        "-> 755",
        "link to /etc/passwd",
        "deleted dir/old",
        "added   a\\nb",
    ):
        assert expected in diff
    assert "dir/same" not in diff and diff.replace("\n", "").isprintable()


def random_script(chance):
    def path():
        return "/".join(chance.choices("abc", k=chance.randint(1, 3)))

    edits = (
        lambda: f"mkdir -p {path()}",
        lambda: f"echo {chance.random()} >> {path()}",
        lambda: f"rm -rf {path()}",
        lambda: f"rm -rf {(p := path())}; mkdir -p {p}/{path()}",
        lambda: f"rm -rf {(p := path())}; echo x > {p}",
        lambda: f"rm -rf {(p := path())}; mv -T {path()} {p}",
        lambda: f"ln -sfT missing/{path()} {path()}",
        lambda: f"chmod {chance.choice([700, 755, 751])} {path()}",
    )
    return "; ".join(chance.choice(edits)() for _ in range(25)) + "; true"


@pytest.mark.parametrize("seed", range(12))
def test_staging_then_applying_equals_running_directly(tmp_path, ws, seed):
    chance = random.Random(seed)
    sh(random_script(chance))
    shutil.copytree(ws, direct := tmp_path / "direct", symlinks=True)
    sh(script := random_script(chance), workspace=direct)
    before, stage = tree(ws), staged(script)
    assert tree(ws) == before
    assert stage.apply().left == [] and tree(ws) == tree(direct)


def test_single_paths(cli, ws):
    stage = staged("mkdir -p a/b; touch a/b/one a/two; rm README.md")
    assert cli("apply", stage.id, "a/b/one", "--yes").returncode == 0
    assert listed(stage) == [("deleted", "README.md"), ("added", "a/two")]
    assert cli("apply", "--yes", "../outside").returncode == 125


def test_what_the_host_would_execute_is_left_out_unless_named(ws):
    make_repository(ws)
    flagged = [".vscode", "sub/.envrc", ".git/hooks/pre-commit", ".git/config"]
    stage = staged("""
        git config core.pager x; touch .git/hooks/pre-commit; ln -s sub .vscode
        mkdir sub; touch sub/.envrc sub/plain
    """)
    assert [change.path for change in stage.changes() if change.executed] == flagged
    for paths in (None, [".git"], ["."]):
        assert stage.apply(paths).left and not (ws / ".git/hooks/pre-commit").exists()
    assert (ws / "sub/plain").exists()
    assert stage.apply(flagged).left == [] and (ws / ".git/hooks/pre-commit").exists()


def test_a_file_that_the_host_changed_is_refused(cli, ws):
    (ws / "dir").mkdir()
    for name in ("during", "after", "removed", "dir/old"):
        (ws / name).write_text("old")
    with jail.Jail("dev", stage=True) as j:
        j.run(
            [
                "sh",
                "-c",
                "for f in during after removed both calm; do echo jail > $f; done; rm -r dir",
            ]
        )
        (ws / "during").write_text("host")
        with pytest.raises(jail.StageError, match="in use"):
            jail.Stage(j.stage).apply()
        assert ("added", "calm") in listed(jail.Stage(j.stage))
    for name in ("after", "both", "dir/new"):
        (ws / name).write_text("host")
    (ws / "removed").unlink()
    assert cli("apply", "--yes").returncode == 1
    assert {(ws / name).read_text() for name in ("during", "after", "both", "dir/new")} == {"host"}
    assert (ws / "calm").exists() and not (ws / "removed").exists()


def test_apply_follows_no_link_and_brings_nothing_special(ws, secret):
    for name in ("swapped", "kept"):
        (ws / name).mkdir()
    (ws / "out").symlink_to(secret.parent)
    stage = staged(
        "echo x > swapped/secret; rm out; mkdir out; echo x > out/secret; mkfifo fifo; touch s"
    )
    os.chmod(f"{stage._stored.upper}/s", 0o6755)  # As if the syscall filter had failed.
    (ws / "swapped").rmdir()
    (ws / "swapped").symlink_to(secret.parent)
    stage.apply()
    assert secret.read_text() == "canary-secret" and (ws / "out/secret").read_text() == "x\n"
    assert stat.S_IMODE((ws / "s").stat().st_mode) == 0o755 and not (ws / "fifo").exists()


DIE_AT = """
import os, sys, jail
stage, left = jail.Stage(sys.argv[1]), int(sys.argv[2])
def count(event, _):
    global left
    if event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod", "os.symlink"):
        if (left := left - 1) < 0: os._exit(9)
sys.addaudithook(count)
stage.apply()
"""


def test_a_killed_apply_loses_nothing_and_can_be_run_again(tmp_path, ws):
    sh("mkdir d e; echo 1 > d/f; echo 2 > g; echo 3 > e/h")
    script = "rm -r d g; echo 4 > d; mkdir -m 750 g; echo 5 > g/i; ln -s d l; echo 6 >> e/h"
    shutil.copytree(ws, direct := tmp_path / "direct")
    sh(script, workspace=direct)
    stage, deaths = staged(script), 0
    while jail.stages():
        subprocess.run([sys.executable, "-c", DIE_AT, stage.id, str(deaths := deaths + 1)])
        assert (ws / "e/h").read_text() in ("3\n", "3\n6\n")
    assert deaths > 5 and tree(ws) == tree(direct)


@pytest.mark.parametrize("killed", [False, True])
def test_read_only_directories_are_applied_to_and_stay_read_only(cli, tmp_path, ws, killed):
    sh("mkdir kept gone; touch kept/f gone/f; chmod 555 kept gone .")
    script = """echo 1 > kept/f; chmod u+w . gone; rm -r gone
        mkdir new; touch new/a new/b; chmod 555 new ."""
    shutil.copytree(ws, direct := tmp_path / "direct")
    sh(script, workspace=direct)
    stage = staged(script)
    unprivileged = [*OTHER_HOST, "--unshare-user", "--uid", "1000"]
    assert cli("apply", "--yes", "new/a", under=unprivileged).returncode == 0
    for step in range(1, 40) if killed else [99]:
        if jail.stages():
            subprocess.run([*unprivileged, sys.executable, "-c", DIE_AT, stage.id, str(step)])
    assert jail.stages() == [] and tree(ws) == tree(direct)
    assert stat.S_IMODE(ws.stat().st_mode) == 0o555


def test_a_host_that_cannot_stage_refuses(ws):
    (ws / "mounted").mkdir()
    under = [*OTHER_HOST, "--unshare-user", "--uid", "1000", "--tmpfs", ws / "mounted"]
    command = [sys.executable, "-m", "jail", "run", "-p", "dev", "--stage", "touch", "ran"]
    for prefix, words in ((under, "overlayfs"), (lacking("setxattr"), "xattrs")):
        done = subprocess.run([*prefix, *command], capture_output=True, text=True)
        assert done.returncode == 125 and words in done.stderr
    assert not (ws / "ran").exists() and jail.stages() == []


def test_a_stored_version_1_stage_still_opens(ws, home):
    (folder := home / ".local/state/jail/stages/0123456789ab").joinpath("upper").mkdir(parents=True)
    (folder / "upper/new").write_text("kept")
    (folder / "stage.json").write_text(
        f'{{"version": 1, "began_ns": 1798000000000000000, "workspace": "{ws}", "executed": [],'
        ' "who": {"agent_id": "a", "task_id": null, "jail": "0123456789ab", "profile": "dev",'
        ' "profile_digest": "0"}, "modes": {}, "host": {}}'
    )
    (stage,) = jail.stages(ws)
    assert stage.agent_id == "a" and stage.apply().left == [] and (ws / "new").read_text() == "kept"
