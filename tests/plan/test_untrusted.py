"""The record of untrusted trees, and the ordinary work that must go on around it."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
from planting import first_on_path, follow, plant
from support import git, make_repository, need, sh

import jail


@pytest.fixture
def old(tmp_path):
    """A tree that an earlier jail had as its workspace."""
    (path := tmp_path / "old one").mkdir()
    sh("true", workspace=path, check=True)
    return path


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """A directory on PATH that an earlier jail was able to write."""
    (path := tmp_path / "tools/bin").mkdir(parents=True)
    shutil.copy("/usr/bin/echo", path / "node")
    sh("true", write=[path.parent], check=True)
    first_on_path(monkeypatch, path)
    return path


def listed(cli):
    return {row["path"]: row["exists"] for row in json.loads(cli("untrusted", "--json").stdout)}


def test_trees_are_listed_and_cleared(cli, ws, old, tmp_path):
    (ws / "a\x1b[2J").mkdir()
    sh("true", workspace="a\x1b[2J")
    sh("true")
    old.rmdir()
    assert listed(cli) == {str(ws): True, f"{ws}/a\x1b[2J": True, str(old): False}
    shown = cli("untrusted").stdout
    assert "\x1b" not in shown and "(gone)" in shown
    inner = cli("untrusted", "clear", "README.md")
    assert inner.returncode == 1 and "still untrusted" in inner.stderr
    follow(cli, inner.stderr)
    assert listed(cli) == {str(old): False}


@pytest.mark.parametrize("granted", [False, True])
def test_a_tree_is_not_cleared_while_a_jail_can_write_it(cli, old, granted):
    options = {"write": [old]} if granted else {"workspace": old}
    with jail.Jail("dev", **options) as opened:
        opened.run(["true"], check=True)
        done = cli("untrusted", "clear", old)
        assert done.returncode == 125 and "may still write" in done.stderr
    assert cli("untrusted", "clear", old).returncode == 0 and str(old) not in listed(cli)


def test_a_tree_is_not_cleared_while_a_stage_waits(cli, old):
    sh("touch new", workspace=old, stage=True, check=True)
    done = cli("untrusted", "clear", old)
    assert done.returncode == 125
    follow(cli, done.stderr)
    assert cli("untrusted", "clear", old).returncode == 0


@pytest.mark.parametrize("variable", ["PYTHONPATH", "LD_LIBRARY_PATH"])
def test_a_search_path_that_a_jail_can_write_is_reported(cli, ws, variable):
    env = os.environ | {variable: "src"}
    assert cli("run", "true", env=env).stderr == ""
    warned = cli("run", "-p", "dev", "true", env=env)
    assert f"{variable} makes jail load code from {ws}/src" in warned.stderr
    passed = cli("run", "-p", "dev", "--env", f"{variable}=src", "printenv", variable)
    assert (passed.stdout, passed.stderr) == ("src\n", "")


def test_a_renamed_tree_stays_untrusted_and_a_new_directory_does_not(cli, old, secret, tmp_path):
    from jail.linux.inodes import directory_identity

    if directory_identity(str(old)) is None:
        pytest.skip("this filesystem has no generation numbers")
    moved = old.rename(tmp_path / "moved")
    (moved / "docs").symlink_to(secret.parent)
    with pytest.raises(jail.ProfileError, match="could have made"):
        sh("true", read=[moved / "docs"])
    shutil.rmtree(moved)
    moved.mkdir()  # On ext4 it tends to get the same inode.
    (moved / "docs").symlink_to(secret.parent)
    sh("true", read=[moved / "docs"], check=True)


def test_other_workspaces_do_not_make_a_plan_stale(tmp_path):
    from jail.owner import plans
    from jail.policy import options

    sh("true")
    request = options.request("dev", None, {})
    first = plans.prepared(request).plan
    (tmp_path / "other").mkdir()
    sh("true", workspace=tmp_path / "other")
    assert plans.prepared(request).plan.host is first.host


def test_a_skipped_toolchain_says_why(cli, tools):
    (warning,) = sh("true").warnings
    assert f"{tools}, on PATH, is not used" in warning
    assert sh("command -v node", read=[tools]).stdout == f"{tools}/node\n"
    assert sh("true", read=[tools]).warnings == []
    follow(cli, warning)
    assert sh("command -v node").stdout == f"{tools}/node\n"


def test_the_hint_for_a_skipped_program_works(tools):
    (tools / "node").rename(tools / "own-tool")
    refused = jail.run(["own-tool", "hello"], allow_exec=["own-tool"])
    assert refused.status == "denied" and "is not used" in refused.warnings[0]
    named = shlex.split(refused.denials[0].hint)[-1]
    assert jail.run([named, "hello"], allow_exec=[named]).stdout == b"hello\n"


def test_the_only_bubblewrap_is_refused_with_the_reason(cli, tools, monkeypatch):
    shutil.copy(shutil.which("bwrap"), tools)
    monkeypatch.setenv("PATH", str(tools))
    with pytest.raises(jail.SetupError, match="an earlier jail could write") as refusal:
        jail.run(["true"])
    follow(cli, refusal.value)
    assert jail.run(["true"]).exit_code == 0


def test_a_skipped_authority_says_why(old, monkeypatch):
    (old / "ca.pem").write_text("-----BEGIN CERTIFICATE-----\nplanted\n-----END CERTIFICATE-----")
    monkeypatch.setenv("SSL_CERT_FILE", str(old / "ca.pem"))
    result = sh("cat $SSL_CERT_FILE", allow_host=["example.com"])
    assert "planted" not in result.stdout and "ca.pem is not used" in result.warnings[0]


def test_host_programs_come_from_trusted_places(ws, tools, monkeypatch):
    from jail.plan.programs import host_program

    for directory in (ws, tools):
        shutil.copy("/usr/bin/true", directory / "sh")
    first_on_path(monkeypatch, ws)
    assert os.path.samefile(host_program("sh"), "/bin/sh")
    assert host_program("no-such-program") is None


def test_doctor_runs_no_planted_program(cli, ws, tmp_path, monkeypatch):
    mark = tmp_path / "ran"
    sh("mkdir sub; " + "; ".join(plant(f"bin/{n}", mark) for n in ("bwrap", "gcc", "ld")))
    need(os.path.exists("/sbin/ldconfig"), "ldconfig")
    first_on_path(monkeypatch, ws / "bin")
    # Without ldconfig, Python looks for a library by running the compiler.
    hiding = ["--ro-bind", "/usr/bin/false", os.path.realpath("/sbin/ldconfig")]
    done = cli("doctor", under=["/usr/bin/bwrap", "--dev-bind", "/", "/", *hiding], cwd="sub")
    assert "libseccomp" in done.stdout and not mark.exists()


def test_a_state_directory_that_a_jail_could_forge_is_refused(cli, old, secret, monkeypatch):
    (old / "link").symlink_to(secret.parent)
    monkeypatch.setenv("XDG_STATE_HOME", str(old / "link"))
    assert "could have made" in cli("run", "true").stderr
    assert os.listdir(secret.parent) == ["secret"]
    monkeypatch.setenv("XDG_STATE_HOME", str(old / "state"))
    for words in (["run", "true"], ["stages"], ["audit", "show"]):
        done = cli(*words)
        assert done.returncode == 125 and "refusing the state directory" in done.stderr
    follow(cli, done.stderr)
    assert cli("run", "true").returncode == 0


def test_profiles_kept_in_the_workspace_go_on_working(ws, monkeypatch):
    (ws / "jail/profiles").mkdir(parents=True)
    (ws / "own.toml").write_text('extends = "dev"')
    (ws / "jail/profiles/mine.toml").write_text('extends = "dev"')
    monkeypatch.setenv("XDG_CONFIG_HOME", str(ws))
    for name in ("mine", "mine", "./own.toml", "./own.toml"):
        assert sh("true", name, check=True).warnings == []


def test_a_profile_is_not_read_through_a_planted_link(profile):
    sh(f"ln -s {profile('')} own.toml", check=True)
    with pytest.raises(jail.ProfileError, match="could have made"):
        sh("true", "./own.toml")


def test_ordinary_hard_links_are_not_reported(ws, tmp_path):
    make_repository(ws)
    git("clone", "-q", "--local", ws, ws / "clone")
    (store := tmp_path / "store").mkdir()
    (store / "index.js").touch()
    for project in (ws, ws / "clone"):
        (project / "node_modules").mkdir()
        os.link(store / "index.js", project / "node_modules/index.js")
    assert sh("true", write=[store]).warnings == []
    assert sh("true", read=["node_modules"]).warnings == []
    assert sh("true", workspace="clone").warnings == []
    assert jail.run(["true"], write=[store]).warnings == []


def python(code, **more):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, **more)


def test_the_fork_server_imports_no_planted_module(ws, tmp_path):
    mark = tmp_path / "ran"
    (ws / "pyseccomp.py").write_text(f"open({str(mark)!r}, 'w')")
    done = python("import jail; jail.run(['true'], check=True)")
    assert done.returncode == 0 and not mark.exists(), done.stderr


def test_the_fork_server_loads_no_planted_library(old):
    (old / "libseccomp.so.2").write_text("not a library")
    env = os.environ | {"LD_LIBRARY_PATH": str(old)}
    done = python("import jail; jail.run(['true'], check=True)", env=env)
    assert done.returncode == 0, done.stderr


def test_jail_says_when_a_command_can_change_its_code(ws, tmp_path):
    shutil.copytree(os.path.dirname(jail.__file__), ws / "lib/jail")
    shutil.copytree(jail.places.shipped_profiles(), ws / "lib/jail/_profiles", dirs_exist_ok=True)

    def run(*words):
        command = [sys.executable, "-m", "jail", "run", *words]
        env = os.environ | {"PYTHONPATH": str(ws / "lib")}
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=100)

    assert run("true").stderr == ""
    warned = run("-p", "dev", "touch", "lib/jail/new")
    assert warned.returncode == 0 and "can change jail's own code" in warned.stderr
    options = shlex.split(warned.stderr.partition("protect it with")[2])
    protected = run("-p", "dev", *options, "touch", "lib/jail/newer")
    assert protected.returncode == 1 and "own code" not in protected.stderr
    (tmp_path / "other").mkdir()
    assert "an earlier jail could write" in run("-w", tmp_path / "other", "true").stderr
