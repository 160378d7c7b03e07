"""A grant at another path, and a workspace that goes with the jail."""

import json
import os
import subprocess
import sys

import pytest
from support import eventually, make_repository, sh

import jail


@pytest.fixture
def data(tmp_path):
    (path := tmp_path / "data").mkdir()
    (path / "a").write_text("one")
    return path


def kept(home):
    return list(home.glob(".local/state/jail/*/*/upper"))


def test_a_mount_is_read_only_unless_it_says_rw(data):
    assert sh("cat /in/a", mount=[f"{data}:/in"]).stdout == "one"
    assert sh("echo two > /in/a", mount=[f"{data}:/in"]).exit_code != 0
    assert sh(f"ls {data}", mount=[f"{data}:/in"]).exit_code != 0
    assert sh("echo two > /in/a", mount=[f"{data}:/in:rw"]).exit_code == 0
    assert sh("cat /opt/x/b", mount=[f"{data}/a:/opt/x/b"]).stdout == "two\n"


def test_what_is_hidden_or_protected_stays_so_in_a_mount(data, home):
    (home / ".config/gh").mkdir(parents=True)
    (home / ".config/gh/token").write_text("canary")
    (data / "k.pem").write_text("canary")
    make_repository(data)
    mount = ["~/.config:/config", f"{data}:/in:rw"]
    with jail.Jail("dev", scratch=True, mount=mount, hide=[f"{data}/*.pem", data / "late"]) as j:
        for name in ("k.pem", "new.pem", "late"):
            (data / "saved").write_text("canary")
            (data / "saved").rename(data / name)
        assert b"canary" not in j.run(["grep", "-rs", "canary", "/in", "/config"]).stdout
        assert j.run(["touch", "/in/.git/hooks/pre-commit"]).exit_code != 0
        assert j.run(["mv", "/in/.git", "/in/old"]).exit_code != 0
        assert j.run(["touch", "/in/new"]).exit_code == 0
        assert j.why("write", "/in/a").rule == f"files.mounts has {data}:/in:rw"
        lift = j.why("read", "/config/gh/token").hint.split()[-1]
    assert sh("cat /config/gh/token", mount=[*mount, lift]).stdout == "canary"


def test_a_writable_mount_is_recorded_and_its_links_are_refused(data, secret):
    sh(f"ln -s {secret.parent} /in/link", mount=[f"{data}:/in:rw", f"{data}:/z"])
    with pytest.raises(jail.ProfileError, match="leads through the link"):
        sh("true", mount=[f"{data}/link:/in"])


@pytest.mark.parametrize(
    ("mount", "message"),
    [
        (["~:/in"], "whole home"),
        (["~/.local/state/jail:/in"], "own state"),
        (["missing:/in"], "does not exist"),
        (["README.md"], "SRC:DST"),
        (["README.md:in"], "SRC:DST"),
        (["README.md:/in:wr"], "SRC:DST"),
        ([".:/"], "collides"),
        ([".:/usr"], "system directory"),
        ([".:/proc/1"], "system directory"),
        ([".:/workspace"], "the workspace"),
        ([".:/in", "README.md:/in"], "another mount"),
        ([".:/in", ".:/in/missing"], "must be a directory"),
    ],
)
def test_bad_mounts_are_refused(mount, message):
    with pytest.raises(jail.ProfileError, match=message):
        sh("true", scratch=True, mount=mount)


def test_a_mount_inside_the_workspace(data, ws, cli):
    (ws / "vendor").mkdir()
    assert sh("cat vendor/a", mount=[f"{data}:{ws}/vendor"]).stdout == "one"
    script = "cat x/y/a && touch x/b"
    assert sh(script, scratch=True, mount=[f"{data}:/workspace/x/y"]).exit_code == 0
    plan = json.loads(cli("run", "--mount", f"{data}:/in", "--dry-run", "--json", "true").stdout)
    assert plan["mounts"]["/in"] == f"bind {data}"


def test_scratch_is_empty_and_goes_with_the_jail(home, ws, cli):
    with jail.Jail("dev", scratch=True) as j:
        assert j.run(["sh", "-c", "pwd; ls -A"]).stdout == b"/workspace\n"
        assert j.run(["ls", ws]).exit_code != 0
        j.run(["sh", "-c", "mkdir -p a/b; echo x > a/b/c; chmod 0 a/b a ."], check=True)
        assert len(kept(home)) == 1
    eventually(lambda: kept(home) == [])
    assert str(ws) not in cli("untrusted").stdout


def test_scratch_needs_no_current_directory(tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert sh("touch a && pwd", scratch=True).stdout == "/workspace\n"
    for directory in ("/", "/usr", os.environ["HOME"]):
        monkeypatch.chdir(directory)
        assert sh("pwd", scratch=True).stdout == "/workspace\n"


def test_scratch_goes_after_a_kill(home):
    code = "import jail; j = jail.Jail('dev', scratch=True); j.write_file('a', ''); input('\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", code], **pipes) as caller:
        caller.stdout.readline()
        assert len(kept(home)) == 1
        caller.kill()
    eventually(lambda: kept(home) == [])


@pytest.mark.parametrize("option", [{"stage": True}, {"home": "project"}])
def test_scratch_refuses_what_needs_a_project(option):
    with pytest.raises(jail.ProfileError, match="scratch workspace"):
        sh("true", scratch=True, **option)


def test_a_mount_of_a_staged_workspace_writes_to_the_stage(ws):
    (ws / ".env").write_text("canary")
    result = sh("cat /in/.env; touch /in/new; ls new", stage=True, mount=[".:/in:rw"])
    assert result.stdout == "new\n" and not (ws / "new").exists()


def test_jails_state_stays_hidden_in_a_mount():
    result = sh("ls /in/state; ls -A /in/state/jail", scratch=True, mount=["~/.local:/in:rw"])
    assert (result.exit_code, result.stdout) == (0, "jail\n")
