"""Promise 4: only allowed programs run, in every descendant."""

import glob
import os
import shutil

import pytest
from support import PYTHON, py, sh

import jail

LOADER = next(iter(glob.glob("/lib64/ld-linux*") + glob.glob("/lib/ld-linux-aarch64*")))


@pytest.fixture
def listed(profile):
    """A writable workspace with a shell, and a few tools to misuse."""
    return profile(
        '[workspace]\nmode = "write"\n[exec]\nallow = ["sh", "cp", "python3"]\nspawn = true\n'
        '[limits]\ntimeout = "60s"',
        extends="reader",
    )


def test_an_unlisted_program_is_refused_by_name():
    result = jail.run(["id"])
    assert (result.status, result.exit_code) == ("denied", 126)
    (denial,) = result.denials
    assert denial.kind == "exec" and denial.target.endswith("/id")
    assert "allowlist" in denial.rule and "--allow-exec id" in denial.hint
    assert jail.run(["id"], allow_exec=["id"]).exit_code == 0


def test_a_missing_program_is_not_found():
    for profile in ("reader", "dev"):
        result = jail.run(["no-such-program"], profile)
        assert (result.status, result.exit_code) == ("not_found", 127)


@pytest.mark.parametrize(
    "route",
    [
        "id",
        "sh -c 'sh -c id'",
        f"{LOADER} /usr/bin/id",
        "cp /usr/bin/id . && ./id",
        "cp /usr/bin/id cat && PATH=.:$PATH cat",
        "cp /usr/bin/id /tmp && /tmp/id",
        f"cp /usr/bin/id /dev/shm && {LOADER} /dev/shm/id",
        f"cp /usr/bin/id ~ && {LOADER} ~/id",
        f"cp /usr/bin/id . && {LOADER} ./id",
        f"exec 3</usr/bin/id; {LOADER} /proc/self/fd/3",
        "exec 3</usr/bin/id; /proc/self/fd/3",
        "./script",
    ],
)
def test_the_allowlist_binds_every_descendant(ws, listed, route):
    (ws / "script").write_text("#!/usr/bin/env id\n".replace("id", "-S sh -c id"))
    (ws / "script").chmod(0o755)
    assert "uid=" not in sh(route, listed).stdout
    assert "uid=" in sh(route).stdout


@pytest.mark.parametrize("argv", ["[path]", f"['{LOADER}', path]"])
def test_a_memfd_cannot_be_run(listed, argv):
    code = f"""
import os
fd = os.memfd_create("x", 0)
os.write(fd, open("/usr/bin/id", "rb").read())
path = f"/proc/self/fd/{{fd}}"
os.execv({argv}[0], {argv})
"""
    assert "uid=" not in py(code, listed).stdout
    assert "uid=" in py(code).stdout


def test_the_loader_itself_is_barred_exactly_where_that_is_reported(listed):
    result = sh(f"{LOADER} /usr/bin/echo ran", listed)
    assert (result.stdout == "") == ("binfmt_misc" in result.enforced["exec"])


def test_a_workspace_file_cannot_take_an_allowed_name(ws, monkeypatch):
    shutil.copy("/usr/bin/id", ws / "cat")
    monkeypatch.setenv("PATH", f"{ws}:.:{os.environ['PATH']}")
    assert jail.run(["cat", "README.md"]).stdout == b"TODO: write\n"
    assert jail.run(["./cat"]).status == "denied"
    assert b"uid=" in jail.run(["./cat"], allow_exec=["./cat"]).stdout


def test_an_allowed_file_in_the_workspace_cannot_be_rewritten(ws, listed):
    shutil.copy("/usr/bin/true", ws / "tool")
    result = sh("./tool && echo ran; cp /usr/bin/id tool; ./tool", listed, allow_exec=["./tool"])
    assert result.stdout == "ran\n"


def test_a_script_needs_its_interpreter_allowed(ws):
    (ws / "script").write_text("#!/bin/sh\necho ran\n")
    (ws / "script").chmod(0o755)
    denied = jail.run(["./script"], allow_exec=["./script"])
    assert denied.status == "denied" and "interpreter" in denied.denials[0].rule
    assert jail.run(["./script"], allow_exec=["./script", "sh"]).stdout == b"ran\n"


def test_without_spawn_there_are_threads_but_no_children():
    code = """
import os, subprocess, threading
thread = threading.Thread(target=print, args=["thread"]); thread.start(); thread.join()
for start in (lambda: os.fork() or os._exit(0), lambda: subprocess.run(["true"]),
              lambda: os.posix_spawnp("true", ["true"], {})):
    try: start(); print("child")
    except PermissionError: pass
"""
    denied = py(code, "reader", allow_exec=[PYTHON], timeout=60)
    assert denied.stdout == "thread\n"
    assert "child processes" in denied.denials[0].rule
    assert py(code, "review", allow_exec=[PYTHON]).stdout == "thread\n" + "child\n" * 3
