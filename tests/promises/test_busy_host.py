"""Promises 1 and 2 hold for a command that runs on while the user edits."""

import contextlib
import json
import signal
import subprocess
import threading

import pytest
from support import JAIL, eventually, git, lacking, make_repository

import jail

# Runs each line of its input, so that one command lives through all of a test's edits.
SHELL = ["sh", "-c", 'while read -r line; do eval "$line" 2>/dev/null; echo "[$?]"; done']


def save(path, text):
    """As editors and git do it."""
    path.with_name("saving").write_text(text)
    path.with_name("saving").rename(path)


def save_with_a_backup(path, text):
    path.rename(path.with_name("backup"))
    path.write_text(text)


def delete_and_write(path, text):
    path.unlink()
    path.write_text(text)


def ask(process, line):
    process.stdin.write(line.encode() + b"\n")
    return process.stdout.readline().decode().strip()


@contextlib.contextmanager
def shell(profile="dev", **options):
    with jail.Jail(profile, **options) as j, j.spawn(SHELL) as process:
        assert ask(process, "true") == "[0]"
        yield lambda line: ask(process, line)


def records(home, action):
    lines = (home / ".local/state/jail/audit/audit.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if record["action"] == action]


@pytest.mark.parametrize("edit", [save, save_with_a_backup, delete_and_write])
def test_a_saved_file_is_covered_again_during_a_command(ws, home, edit):
    (ws / ".env").write_text("canary")
    with shell() as sh:
        for _ in range(3):
            edit(ws / ".env", "canary")
            assert eventually(lambda: sh("grep -q canary .env") == "[1]")
            assert sh("echo x > .env") == "[0]" and (ws / ".env").read_text() == "canary"
        save(ws / "README.md", "canary")
        assert sh("grep -q canary README.md") == "[0]"
    assert {record["target"] for record in records(home, "cover")} == {str(ws / ".env")}


@pytest.fixture
def swap(ws):
    for name in ("conf", "other"):
        (ws / name).mkdir()
        (ws / name / "key").write_text("canary")
        (ws / name / "public").write_text(name)
    return lambda: ((ws / "conf").rename(ws / "old"), (ws / "other").rename(ws / "conf"))


def test_a_swap_below_an_overlay_keeps_the_cover_and_the_user_is_told(swap):
    with jail.Jail("dev", stage=True, hide=["conf/key"]) as j:
        assert j.run(["cat", "conf/public"]).warnings == []
        swap()
        result = j.run(["cat", "conf/key"])
    assert result.stdout == b"" and "conf was replaced" in result.warnings[0]


def test_a_swapped_directory_is_covered_again(ws, swap):
    with shell(hide=["conf/key"]) as sh:
        swap()
        assert eventually(lambda: sh("cat conf/key >/dev/null") == "[1]")
        assert eventually(lambda: sh("python3 -c \"import os; os.rename('conf', 'x')\"") != "[0]")
        assert sh("cat conf/public") == "other[0]"
        assert sh("cd conf") == "[0]"
        save(ws / "conf/key", "canary")
        assert eventually(lambda: sh("cat key >/dev/null") == "[1]")


@pytest.mark.parametrize("stage", [False, True])
def test_a_hidden_file_that_appears_is_covered_and_the_user_is_told(ws, stage):
    with jail.Jail("dev", hide=["sub/key"], stage=stage) as j, j.spawn(SHELL) as process:
        (ws / "sub").mkdir()
        for name in (".env", "sub/key", "sub/public"):
            save(ws / name, "canary")
        assert eventually(lambda: ask(process, "grep -q canary .env sub/key") != "[0]")
        assert ask(process, "cat sub/public") == "canary[0]"
        assert any("sub/key appeared" in warning for warning in j.run(["true"]).warnings)


def test_a_staged_command_keeps_the_dotenv_that_it_made():
    with jail.Jail("dev", stage=True) as j:
        j.write_file(".env", "its own")
        assert j.run(["sh", "-c", "sleep 0.1; cat .env"]).stdout == b"its own"


def test_a_new_match_of_a_pattern_is_covered_for_a_process_in_its_directory(ws):
    (ws / "app").mkdir()
    with shell(hide=["app/*.pem"]) as sh:
        assert sh("cd app") == "[0]"
        for _ in range(2):
            save(ws / "app/key.pem", "canary")
            assert eventually(lambda: sh("cat key.pem >/dev/null") == "[1]")
        assert sh("mv ../app ../elsewhere") != "[0]"
        assert sh("echo x > notes.txt") == "[0]"


def test_a_protected_file_that_appears_is_covered(ws, profile):
    with shell(profile('[workspace]\nprotect = ["Makefile"]')) as sh:
        save(ws / "Makefile", "all:")
        assert eventually(lambda: sh("test -w Makefile") == "[1]")
        assert sh("cat Makefile") == "all:[0]"


def test_a_script_that_the_host_names_meanwhile_is_protected_without_an_alert(ws):
    make_repository(ws)
    (ws / "pager.sh").write_text("#!/bin/sh\n")
    alerts = []
    with shell(on_alert=alerts.append) as sh:
        assert sh("test -w pager.sh") == "[0]"
        git("config", "core.pager", "./pager.sh")
        assert eventually(lambda: sh("test -w pager.sh") == "[1]") and alerts == []


def test_a_command_cannot_hold_the_hosts_lock_of_gits_config(ws):
    make_repository(ws)
    with jail.Jail("dev") as j, j.spawn(SHELL) as process:
        assert ask(process, "exec 7>>.git/config.lock") == "[0]"
        git("config", "user.name", "Ada")
        assert ask(process, "echo '[core] pager = evil' >&7") == "[0]"
    assert "evil" not in git("config", "--list") and git("config", "--local", "user.name")


@pytest.mark.parametrize("under", [(), lacking("inotify_init1", error="EMFILE")])
def test_covers_are_kept_while_the_caller_is_stopped(ws, under):
    (ws / ".env").write_text("canary")
    script = "touch ready; until [ -e saved ]; do sleep 0.02; done;"
    script += "while grep -q canary .env; do sleep 0.02; done; touch covered"
    command = [*under, *JAIL, "run", "-p", "dev", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as caller:
        try:
            assert eventually((ws / "ready").exists)
            caller.send_signal(signal.SIGSTOP)
            save(ws / ".env", "canary")
            (ws / "saved").touch()
            assert eventually((ws / "covered").exists)
        finally:
            caller.kill()


def test_chmod_does_not_keep_a_cover_from_coming_back(ws):
    (ws / "sub").mkdir()
    (ws / "sub/key").write_text("canary")
    (ws / "new").write_text("canary")
    with shell(hide=["sub/key"]) as sh:
        assert sh("chmod 300 sub") == "[0]"
        (ws / "new").rename(ws / "sub/key")
        assert eventually(lambda: sh("cat sub/key >/dev/null") == "[1]")
        assert sh("chmod 700 sub") == "[0]"


@pytest.mark.parametrize("afterwards", ["true", "chmod 755 api"])
def test_chmod_does_not_keep_a_new_secret_from_being_hidden(ws, tmp_path, afterwards):
    (other := tmp_path / "other").mkdir()
    with shell(write=[other]) as sh:
        assert sh(f"sleep 1; mkdir -m 311 api; sleep 1; {afterwards}; sleep 1") == "[0]"
        save(ws / "api/.env", "KEY=canary\n")
        assert eventually(lambda: sh("grep -q canary api/.env") == "[1]")
        assert sh("echo plain > api/notes; chmod 755 api; grep -q plain api/notes") == "[0]"


def test_an_allowed_program_that_the_host_rebuilds_needs_a_new_jail(ws):
    subprocess.run(["install", "/usr/bin/false", ws / "tool"], check=True)
    with jail.Jail("reader", write=["."], allow_exec=["./tool"]) as j:
        assert j.run(["./tool"]).exit_code == 1
        subprocess.run(["install", "/usr/bin/true", ws / "tool"], check=True)
        result = j.run(["./tool"])
        assert result.exit_code == 126 and "new jail" in result.warnings[0]
    assert jail.run(["./tool"], write=["."], allow_exec=["./tool"]).exit_code == 0


def test_every_jail_starts_protected_while_the_host_saves_in_a_loop(ws):
    make_repository(ws)
    (ws / ".env").write_text("")
    config, stop = (ws / ".git/config").read_text(), threading.Event()

    def edit():
        while not stop.wait(0.0005):
            save(ws / ".git/config", config)
            save(ws / ".env", "")

    editor = threading.Thread(target=edit)
    editor.start()
    try:
        assert {jail.run(["true"], "dev").exit_code for _ in range(15)} == {0}
        j = jail.Jail("dev")
    finally:
        stop.set()
        editor.join()
    with j:
        assert j.run(["git", "config", "core.pager", "evil"]).exit_code == 0
    assert (ws / ".git/config").read_text() == config
