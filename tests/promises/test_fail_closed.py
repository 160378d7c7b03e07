"""Promises 12 and 13: no layer, no command; and hostile text stays text."""

import os
import shutil
import threading

import pytest
from support import LANDLOCK_CALLS, OTHER_HOST, eventually, lacking, without_cgroups

import jail
from jail.features.covers.owner.arrivals import Arrivals
from jail.features.git.owner.part import PrivateRepositories
from jail.features.git.storage.trees import Trees
from jail.features.secrets.owner import Secrets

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


def hides_a_new_secret(j, path):
    """While a command runs, so that only the watcher's thread can have done it."""
    wait = (
        f"until [ -e saved ]; do sleep 0.02; done; while grep -q canary {path}; do sleep 0.02; done"
    )
    with j.spawn(["sh", "-c", wait], timeout=20) as process:
        path.write_text("KEY=canary")
        (path.parent / "saved").touch()
        return process.wait() == 0


@pytest.mark.parametrize(
    "step",
    [
        (Secrets, "check"),
        (Secrets, "extend"),
        (Trees, "look"),
        (PrivateRepositories, "_extend_watch"),
        (Arrivals, "read"),
    ],
    ids=lambda step: step[1],
)
def test_an_unforeseen_error_in_watching_ends_that_jail_and_no_other(ws, monkeypatch, step):
    def fail(*_, **__):
        raise ValueError("unforeseen")

    with jail.Jail("dev", hide=["*.pem"]) as j, j.spawn(["sleep", "60"]) as process:
        with monkeypatch.context() as patch:
            patch.setattr(*step, fail)
            (ws / "new").mkdir()
            assert eventually(lambda: process.poll() is not None) and process.result.aborted
        with pytest.raises(jail.SetupError, match="unforeseen"):
            j.run(["true"])
    with jail.Jail("dev") as other:
        assert hides_a_new_secret(other, ws / ".env")


def test_a_jail_that_gets_no_thread_to_watch_leaves_the_next_one_watched(ws, monkeypatch):
    def start_any_other(thread):
        if thread.name == "jail-watch":
            raise RuntimeError("can't start new thread")
        start(thread)

    start = threading.Thread.start
    with monkeypatch.context() as patch, pytest.raises(jail.SetupError, match="thread"):
        patch.setattr(threading.Thread, "start", start_any_other)
        jail.run(["touch", "ran"], "dev")
    with jail.Jail("dev") as j:
        assert hides_a_new_secret(j, ws / ".env") and not (ws / "ran").exists()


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
