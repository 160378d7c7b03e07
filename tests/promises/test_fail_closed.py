"""Promises 12 and 13: no layer, no command; and hostile text stays text."""

import os
import shutil

import pytest
from support import LANDLOCK_CALLS, OTHER_HOST, lacking, without_cgroups

TOUCH = ("run", "-p", "dev", "--", "touch", "ran")


def refused(done, ws, *words):
    assert done.returncode == 125 and not (ws / "ran").exists()
    assert done.stderr.startswith("jail: ") and "Traceback" not in done.stderr
    return all(word in done.stderr for word in words)


@pytest.mark.parametrize(
    "call",
    [
        *("setns", "unshare", "pivot_root", "open_tree", "move_mount", "mount_setattr", "fsopen"),
        *("capset", "seccomp", "landlock_add_rule", "landlock_restrict_self", "prlimit64"),
    ],
)
def test_a_layer_that_fails_stops_the_command(cli, ws, call):
    assert refused(cli(*TOUCH, under=lacking(call, error="EPERM")), ws)


def test_the_same_command_runs_when_no_layer_fails(cli, ws):
    assert cli(*TOUCH, under=lacking("acct")).returncode == 0 and (ws / "ran").exists()


def test_require_refuses_a_host_without_the_layer(cli, ws, profile):
    for layer, under in (("landlock", lacking(*LANDLOCK_CALLS)), ("cgroup", without_cgroups())):
        done = cli("run", "-p", profile(f'require = ["{layer}"]'), "touch", "ran", under=under)
        assert refused(done, ws, layer)
    assert cli("run", "-p", profile('require = ["landlock"]'), "true").returncode == 0


def test_without_bubblewrap_the_fix_is_named(cli, ws, tmp_path):
    done = cli(*TOUCH, env=os.environ | {"PATH": str(tmp_path / "empty")})
    assert refused(done, ws, "bubblewrap", "install")


def test_without_user_namespaces_the_fix_is_named(cli, ws):
    under = [*OTHER_HOST, "--unshare-user", "--disable-userns"]
    assert refused(cli(*TOUCH, under=under), ws, "user namespaces", "max_user_namespaces")


def test_a_bubblewrap_in_the_workspace_is_never_used(cli, ws):
    (ws / "bwrap").write_text(f"#!/bin/sh\ntouch {ws}/ran\n")
    (ws / "bwrap").chmod(0o755)
    done = cli("run", "true", env=os.environ | {"PATH": f"{ws}:.:{os.environ['PATH']}"})
    assert done.returncode == 0 and not (ws / "ran").exists()


def test_modules_and_profiles_in_the_workspace_are_never_loaded(cli, ws):
    for name in ("click", "psutil", "prctl", "tomllib"):
        (ws / f"{name}.py").write_text(f"open({str(ws / 'ran')!r}, 'w')")
    (ws / "reader.toml").write_text('extends = "dev"')
    assert cli("run", "touch", "ran").returncode == 126 and not (ws / "ran").exists()


def test_hostile_names_stay_text_in_messages(cli, ws):
    name = "evil\x1b]0;title\x07\njail: forged\u202e"
    shutil.copy("/usr/bin/true", ws / name)
    for done in (cli("run", f"./{name}"), cli("why", "exec", f"./{name}")):
        said = done.stdout + done.stderr
        assert "evil\\x1b]0;title\\x07\\njail: forged\\u202e" in said
        assert (
            all(line.isprintable() for line in said.splitlines()) and "\njail: forged" not in said
        )
