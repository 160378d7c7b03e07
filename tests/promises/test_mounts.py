"""A grant at another path, and a workspace that goes with the jail."""

import json
import os
import subprocess
import sys
import time

import pytest
from support import eventually, git, make_repository, sh, without_notes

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
        assert j.run(["touch", "/in/.git/hooks/pre-commit"]).exit_code == 0
        assert not (data / ".git/hooks/pre-commit").exists()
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
    assert without_notes(result.stdout) == "new\n" and not (ws / "new").exists()


def test_jails_state_stays_hidden_in_a_mount():
    result = sh("ls /in/state; ls -A /in/state/jail", scratch=True, mount=["~/.local:/in:rw"])
    assert (result.exit_code, result.stdout) == (0, "jail\n")


@pytest.fixture
def inner(data, monkeypatch):
    """A workspace inside `data`, so that a grant of `data` shows it by a second path."""
    (path := data / "inner").mkdir()
    (path / "fixed").mkdir()
    monkeypatch.chdir(path)
    return path


@pytest.fixture(params=["mount", "mount_at"])
def second_path(request, data, inner, profile):
    """`second_path(mode)` gives a profile, and where its jails see `inner` once more."""

    def make(mode):
        if request.param == "mount":
            body = f'[workspace]\nmode = "{mode}"\n[files]\nmounts = ["{data}:/in:rw"]'
            return profile(body), "/in/inner"
        body = f'[workspace]\nmode = "{mode}"\nmount_at = "/work"\n[files]\nwrite = ["{data}"]'
        return profile(body), inner

    return make


def test_what_is_read_only_stays_so_by_a_second_path(second_path, inner, data):
    reading, path = second_path("read")
    sh(f"touch {path}/new {path}/../beside", reading)
    assert not (inner / "new").exists() and (data / "beside").exists()
    writing, path = second_path("write")
    sh(f"touch {path}/new {path}/fixed/new", writing, read=["fixed"])
    assert (inner / "new").exists() and not (inner / "fixed/new").exists()


def is_covered_once_saved(j, on_host, in_jail):
    """Whether a running command comes to see the host's new `open`, but not its new `.env`."""
    script = f"echo; while read _; do echo $(grep -hv ^# {in_jail}/.env {in_jail}/open); done"
    reader = j.spawn(["sh", "-c", script])
    reader.stdout.readline()
    time.sleep(0.3)  # Past jail's first look, so that only its watch can notice.
    for name in (".env", "open"):
        (on_host / "saved").write_text(name)
        (on_host / "saved").rename(on_host / name)

    def seen():
        reader.stdin.write(b"\n")
        reader.stdin.flush()
        return reader.stdout.readline()

    return eventually(lambda: seen() == b"open\n", patience=10)


def test_a_late_secret_is_covered_by_a_second_path_to_a_stage(second_path, inner):
    staging, path = second_path("stage")
    with jail.Jail(staging) as j:
        assert is_covered_once_saved(j, inner, path)


def test_a_saved_secret_is_covered_in_a_mount_inside_a_stage(data, ws):
    (ws / "vendor").mkdir()
    (data / ".env").write_text("old")
    with jail.Jail("dev", stage=True, mount=[f"{data}:{ws}/vendor"], hide=[data / ".env"]) as j:
        assert is_covered_once_saved(j, data, "vendor")


@pytest.mark.parametrize("viewed", ["", "sub", "sub/a.lock"])
@pytest.mark.parametrize("writable", ["workspace", "mount"])
def test_a_read_only_view_switches_off_no_protect_pattern(writable, viewed, ws, data, profile):
    top, inside, mount = (ws, ".", []) if writable == "workspace" else (data, "/in", [":/in:rw"])
    (top / "sub").mkdir()
    (top / "sub/a.lock").write_text("kept")
    sh(
        f"cd {inside}/sub; echo x > b; echo x > a.lock",
        profile(f'[workspace]\nprotect = ["{top}/**/*.lock"]'),
        mount=[*(f"{top}{rest}" for rest in mount), f"{top / viewed}:/view"],
    )
    assert (top / "sub/a.lock").read_text() == "kept" and (top / "sub/b").exists()


def test_a_mounted_match_is_open_at_its_target_alone(ws):
    (ws / "k.pem").write_text("key")
    with jail.Jail("dev", hide=["*.pem"], mount=["k.pem:/k"]) as j:
        for _ in range(2):
            assert j.run(["cat", "k.pem"]).stdout == b""
            assert j.run(["cat", "/k"]).stdout == b"key"
            (ws / "saved").write_text("key")
            (ws / "saved").rename(ws / "k.pem")


@pytest.mark.parametrize("key", ["[files]\nhide", "[workspace]\nprotect"])
@pytest.mark.parametrize("name", ["a", "a*"])
def test_a_restriction_by_a_mounts_target_is_refused(key, name, data, profile):
    mount = [f"{data}:/in:rw"]
    with pytest.raises(jail.ProfileError, match="host paths") as refusal:
        sh("true", profile(f'{key} = ["/in/{name}"]'), mount=mount)
    advised = str(refusal.value).split()[-1]
    sh("echo two > /in/a; touch /in/b", profile(f'{key} = ["{advised}"]'), mount=mount)
    assert (data / "a").read_text() == "one" and (data / "b").exists()


def test_a_mount_of_its_repository_leaves_a_worktree_working(data, ws):
    make_repository(data)
    (ws / "README.md").unlink()
    git("worktree", "add", "-q", ws, cwd=data)
    assert sh("git log --format=%s", mount=[f"{data}:/main:rw"]).stdout == "first\n"
