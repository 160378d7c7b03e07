"""A held directory that comes while a command runs. It may be the command's, or the user's."""

import contextlib
import errno
import os
import re
import signal
import subprocess
import tarfile
import time
from pathlib import Path

import pytest
from staging import on_host
from support import JAIL, eventually, git, make_repository, py, sh

import jail
from jail import places
from jail.features.covers.owner.arrivals import Arrivals
from jail.features.git.owner.mounting import Mounts
from jail.features.git.storage import vetted
from jail.features.git.storage.held_directories import HeldDirectories
from jail.features.git.storage.trees import Trees
from jail.linux import kernel

IS_ROOT = os.geteuid() == 0
UNTIL_TOLD = "until test -e go; do sleep 0.1; done"


@pytest.fixture(autouse=True)
def repository(ws, home):
    make_repository(ws)


KEEPS_WRITING = """import contextlib, os, time
end, opened = time.monotonic() + 2, set()
while time.monotonic() < end:
    with contextlib.suppress(OSError):
        os.makedirs(".zed", exist_ok=True)
        if os.stat(".zed").st_ino not in {os.fstat(fd).st_ino for fd in opened}:
            opened.add(os.open(".zed", os.O_RDONLY))
    for fd in opened:
        with contextlib.suppress(OSError):
            os.close(os.open("tasks.json", os.O_CREAT, dir_fd=fd))
"""


@pytest.mark.parametrize("pauses", [True, False])
def test_a_command_that_keeps_writing_to_a_new_one_leaves_nothing(ws, cli, monkeypatch, pauses):
    if not pauses:
        monkeypatch.setattr(Mounts, "paused", lambda _: contextlib.nullcontext(lambda _: True))
    py(KEEPS_WRITING, check=True)
    assert not (ws / ".zed/tasks.json").exists()
    assert cli("apply", "--yes", ".zed").returncode == 0 and (ws / ".zed/tasks.json").exists()


def test_nor_does_one_in_a_jail_that_has_not_made_the_mount_point(ws, home):
    script = "until cd .codex; do :; done 2> /dev/null; sleep 1.5; touch a; cd ..; touch .codex/b"
    with jail.Jail("dev") as first, first.spawn(["sh", "-c", script]) as process:
        (home / ".codex").mkdir()
        with jail.Jail("dev", home="other"):
            assert process.wait() == 0
    assert not list(ws.glob(".codex/*"))
    assert [change.path for change in jail.stages()[0].changes()] == [".codex/a", ".codex/b"]


@pytest.mark.parametrize("failing", [(Trees, "_look"), (HeldDirectories, "_take_in_again")])
def test_a_new_one_that_cannot_be_taken_in_is_renamed(ws, monkeypatch, failing):
    def no_room(*arguments):
        if list(ws.glob(".zed*")):
            raise OSError(errno.ENOSPC, "No space left on device")
        working(*arguments)

    working = getattr(*failing)
    monkeypatch.setattr(*failing, no_room)
    monkeypatch.setattr(Mounts, "paused", lambda _: contextlib.nullcontext(lambda _: True))
    with contextlib.suppress(jail.JailError):
        py(KEEPS_WRITING)
    assert not (ws / ".zed/tasks.json").exists() and list(ws.glob(".zed.held-by-jail*"))


def test_the_users_files_survive_their_replacing_the_directory_during_a_command(ws):
    on_host("mkdir .vscode; echo mine > .vscode/a")
    with jail.Jail("dev") as j, j.spawn(["sleep", "30"]):
        on_host("cp -a .vscode new; mv .vscode old; mv new .vscode")
        assert j.run(["cat", ".vscode/a"]).stdout == b"mine\n"
    assert (ws / ".vscode/a").read_text() == "mine\n"


@pytest.mark.parametrize(
    "holding",
    [
        "fd = os.open('.codex', os.O_PATH); wait()",
        "socket.send_fds(near, [b'x'], [fd := os.open('.codex', 0)]); os.close(fd); wait(); "
        "(fd,) = socket.recv_fds(far, 1, 1)[1]",
    ],
)
def test_a_descriptor_of_another_jails_mount_point_is_noticed(ws, monkeypatch, holding):
    script = f"""import os, socket, time
near, far = socket.socketpair()
def wait():
    print(flush=True)
    while not os.path.exists(".codex/.jail-keep"): time.sleep(0.05)
    time.sleep(0.5)
print(flush=True)
while not os.path.exists(".codex"): time.sleep(0.01)
{holding}
os.close(os.open("planted", os.O_CREAT, dir_fd=fd))"""
    with jail.Jail("dev") as j, j.spawn(["python3", "-c", script]) as process:
        process.stdout.readline()
        with monkeypatch.context() as patch:  # As if the other jail had its turn first.
            patch.setattr(HeldDirectories, "sync", lambda *_, **__: [])
            record = vetted.Record(places.state_dir())
            (ws / ".codex").mkdir()
            record.add(str(ws / ".codex"), vetted.identity(str(ws / ".codex")), is_jails=True)
            process.stdout.readline()
        (ws / "news").touch()
        assert process.wait() == 0
    assert not (ws / ".codex/planted").exists()
    assert [change.path for change in jail.stages()[0].changes()] == [".codex/planted"]


@pytest.mark.skipif(not kernel.is_at_least(6, 1), reason="it cannot count descriptors in transit")
def test_a_jail_that_never_opened_it_leaves_what_the_user_has_applied(ws, cli):
    with jail.Jail("dev") as j, j.spawn(["sh", "-c", UNTIL_TOLD]) as process:
        sh("mkdir .zed; echo theirs > .zed/a", check=True)
        assert eventually(lambda: j.run(["test", "-e", ".zed/.jail-keep"]).exit_code == 0)
        assert cli("apply", "--yes", ".zed").returncode == 0
        on_host("echo mine > .zed/b; touch go")
        assert process.wait() == 0
    assert sorted(path.name for path in (ws / ".zed").iterdir()) == ["a", "b"]


def test_the_users_files_outlast_a_command_that_destroys_the_copy(ws):
    script = f"echo; {UNTIL_TOLD}; rm .zed/a"
    with jail.Jail("dev") as j, j.spawn(["sh", "-c", script]) as process:
        process.stdout.readline()
        on_host("mkdir new; echo mine > new/a; mv new .zed")
        told = j.run(["true"]).warnings
        (ws / "go").touch()
        assert process.wait() == 0
    with tarfile.open(re.search(r"/\S+\.tar", " ".join(told))[0]) as original:
        assert original.extractfile(".zed/a").read() == b"mine\n"


def test_replacing_the_directory_keeps_the_jails_edit_and_makes_no_conflict(ws, cli):
    on_host("mkdir .zed; echo old > .zed/a")
    with jail.Jail("dev") as j, j.spawn(["sleep", "30"]):
        j.run(["sh", "-c", "echo theirs > .zed/a"], check=True)
        on_host("mkdir new; echo mine > new/a; mv .zed old; mv new .zed")
        j.run(["true"])
    assert cli("apply", "--yes", ".zed").returncode == 0
    found = {path.name: path.read_text() for path in (ws / ".zed").iterdir()}
    assert found == {"a": "mine\n", "a.held-by-jail": "theirs\n"}


@pytest.mark.parametrize("has_company", [False, True])
@pytest.mark.parametrize(
    "script",
    ["{ echo 1; sleep 2; echo 2; } > .zed/log", "cd .zed; echo 1 > log; sleep 2; echo 2 >> log"],
)
def test_a_command_loses_nothing_that_it_writes_later(ws, script, has_company):
    with jail.Jail("dev") if has_company else contextlib.nullcontext():
        done = sh(f"mkdir .zed; {script}", check=True)
    assert not list(ws.glob(".zed/*")) and ".zed.held-by-jail" in " ".join(done.warnings)
    assert (ws / ".zed.held-by-jail/log").read_text() == "1\n2\n"


def test_nothing_is_left_or_committed_if_it_writes_no_more(ws):
    script = "mkdir .zed; cd .zed; touch a; sleep 2; git -C .. status --short"
    assert sh(script, check=True).stdout == "?? .zed/\n"
    assert not list(ws.glob("*.held-by-jail"))


@pytest.mark.parametrize(
    "making",
    [
        "truncate -s 1M odd",
        "head -c 65M /dev/zero > odd",
        "seq 10001 | xargs touch",
        pytest.param("touch odd; chmod 0 odd", marks=pytest.mark.skipif(IS_ROOT, reason="root")),
    ],
)
def test_one_that_cannot_be_held_whole_is_only_renamed(ws, making):
    on_host(f"mkdir new; cd new; touch a; {making}")
    names = sorted(os.listdir(ws / "new"))
    with jail.Jail("dev") as j, j.spawn(["sleep", "30"]):
        on_host("mv new .zed")
        assert ".zed.held-by-jail" in " ".join(j.run(["true"]).warnings)
    assert sorted(os.listdir(ws / ".zed.held-by-jail")) == [".gitignore", *names]
    assert git("status", "--short") == ""


@pytest.mark.parametrize("command", ["stages", "diff"])
def test_only_the_owner_fills_a_copy_since_it_knows_what_is_hidden(ws, cli, monkeypatch, command):
    on_host("mkdir .zed")
    with jail.Jail("dev") as j:
        j.run(["touch", ".zed/a"], check=True)
        on_host("echo KEY=canary > .zed/.env; echo plain > .zed/plain")
        assert (
            j.run(["grep", "-rl", "-e", "canary", "-e", "plain", ".zed"]).stdout == b".zed/plain\n"
        )
        with monkeypatch.context() as patched:
            patched.setattr(Trees, "look", lambda *_, **__: None)  # The owner would remove it.
            assert cli(command).returncode == 0
            copies = Path(places.state_dir()).glob("repositories/stores/*/held/*/.zed/.env")
            assert not any("canary" in copy.read_text() for copy in copies if copy.is_file())


def test_such_a_match_does_not_flow_into_an_old_one_either(ws, monkeypatch):
    on_host("mkdir .zed")
    monkeypatch.setattr(Arrivals, "read", lambda self, warn: [])
    with jail.Jail("dev", hide=["*.pem"]) as j:
        on_host("echo secret > .zed/a.pem; echo plain > .zed/plain")
        assert j.run(["cat", ".zed/a.pem", ".zed/plain"]).stdout == b"plain\n"
    assert jail.stages() == [] and (ws / ".zed/a.pem").read_text() == "secret\n"


def test_a_killed_jail_leaves_nothing_in_another_jails_mount_point(ws, home):
    script = "echo; until cd .codex; do :; done 2> /dev/null; sleep 2; touch a; echo; sleep 60"
    command = [*JAIL, "run", "-p", "dev", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        (home / ".codex").mkdir()
        with jail.Jail("dev", home="other"):
            owner.stdout.readline()
        owner.kill()
    sh("true")
    assert not (ws / ".codex/a").exists()
    assert [change.path for change in jail.stages()[0].changes()] == [".codex/a"]


@pytest.mark.parametrize("next_command", [["run", "-p", "dev", "true"], ["apply"]])
def test_what_is_renamed_after_a_kill_is_told_once(ws, cli, next_command):
    on_host("mkdir new; echo KEY=mine > new/.pgpass")
    command = [*JAIL, "run", "-p", "dev", "sh", "-c", "echo; sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        owner.send_signal(signal.SIGSTOP)  # So that only the fork server sees the directory.
        on_host("mv new .zed")
        owner.kill()
    assert eventually(lambda: not os.listdir(f"{places.state_dir()}/repositories/writers"))
    assert (ws / ".zed.held-by-jail/.pgpass").exists()
    assert ".zed.held-by-jail" in cli(*next_command).stderr
    assert "it is now" not in cli(*next_command).stderr


def test_a_private_directory_of_the_users_comes_back_private(ws, cli):
    with jail.Jail("dev") as j, j.spawn(["sleep", "30"]):
        on_host("mkdir -m 700 new; echo mine > new/a; mv new .zed")
    assert cli("apply", "--yes", ".zed").returncode == 0
    assert (ws / ".zed").stat().st_mode & 0o777 == 0o700


def test_nor_does_discard_fill_a_copy(ws, cli, monkeypatch):
    on_host("mkdir .zed; echo mine > .zed/plain")
    with jail.Jail("dev") as j:
        j.run(["sh", "-c", "echo other > .zed/plain"], check=True)
        assert cli("discard").returncode == 0
        assert j.run(["cat", ".zed/plain"]).stdout == b"mine\n"  # The owner has filled it.
        j.run(["touch", ".zed/a"], check=True)
        (copy,) = Path(places.state_dir()).glob("repositories/stores/*/held/*/.zed")
        with monkeypatch.context() as patched:
            patched.setattr(Trees, "look", lambda *_, **__: None)
            (copy / ".env").write_text("KEY=commands\n")
            on_host("echo KEY=canary > .zed/.env")
            assert cli("discard").returncode == 0
            assert not any("canary" in path.read_text() for path in copy.glob(".env"))
    assert jail.stages() == [] and (ws / ".zed/.env").read_text() == "KEY=canary\n"


def test_discard_gives_an_open_jail_a_deleted_file_back(cli):
    on_host("mkdir .zed; echo mine > .zed/plain")
    with jail.Jail("dev") as j:
        j.run(["rm", ".zed/plain"], check=True)
        time.sleep(3)  # The jail goes idle.
        assert cli("discard").returncode == 0
        assert j.run(["cat", ".zed/plain"]).stdout == b"mine\n"
