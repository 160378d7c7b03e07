"""Promises 6 to 9: no privilege, nothing inherited, no network, no reach to other processes."""

import os
import socket
import subprocess
from pathlib import Path

import pytest
from support import JAIL, PYTHON, py, sh

import jail


def test_there_is_no_privilege():
    lines = jail.run(["cat", "/proc/self/status"], text=True).stdout.splitlines()
    status = {key: value.split() for key, _, value in (line.partition(":") for line in lines)}
    assert {int(status[f"Cap{n}"][0], 16) for n in ("Inh", "Prm", "Eff", "Bnd", "Amb")} == {0}
    assert status["NoNewPrivs"] == ["1"] and status["Seccomp"] == ["2"]
    assert "0" not in status["Uid"] + status["Gid"]
    assert int(status["SigBlk"][0], 16) == int(status["SigIgn"][0], 16) & 0x7FFFFFFF == 0


def test_every_namespace_is_new():
    kinds = ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")
    inside = jail.run(["readlink", *(f"/proc/self/ns/{k}" for k in kinds)], "dev", text=True)
    assert len(inside.stdout.split()) == len(kinds)
    assert not set(inside.stdout.split()) & {os.readlink(f"/proc/self/ns/{k}") for k in kinds}


def test_user_changes_the_host_identity_and_needs_root(request):
    if os.getuid() != 0:
        with pytest.raises(jail.ProfileError, match="needs root"):
            jail.run(["true"], user="nobody")
        return
    ws = Path(request.getfixturevalue("public_directory"))
    os.chdir(ws)
    (ws / "roots").write_text("canary")
    (ws / "roots").chmod(0o600)
    result = sh("touch made; cat roots; echo out > /dev/stdout", user="nobody")
    assert result.stdout == "out\n" and (ws / "made").stat().st_uid == 65534
    assert sh("cat roots").stdout == "canary"


def test_the_environment_is_stripped(cli, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "canary-token")
    script = ["sh", "-c", "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline"]
    assert "canary-token" not in cli("run", "-p", "dev", *script).stdout
    assert b"canary-token" not in jail.run(script, "dev").stdout
    assert "API_TOKEN=canary-token" in cli("run", "-p", "dev", "--env", "API_TOKEN", "env").stdout


def test_only_three_descriptors_are_inherited(cli, secret):
    with open(secret) as leak:
        os.set_inheritable(leak.fileno(), True)
        listing = ["ls", "/proc/self/fd"]  # The fourth is its own, for the directory.
        assert cli("run", *listing, pass_fds=[leak.fileno()]).stdout.split() == list("0123")
        assert jail.run(listing, text=True).stdout.split() == list("0123")


def test_a_redirected_file_is_only_a_stream(cli, secret):
    code = "import os; print(input()); os.fchmod(0, 0o777); open('/proc/self/fd/0', 'w').write('x')"
    before = secret.stat().st_mode
    with open(secret) as stdin:
        assert cli("run", "-p", "dev", PYTHON, "-c", code, stdin=stdin).stdout == "canary-secret\n"
    assert (secret.stat().st_mode, secret.read_text()) == (before, "canary-secret")


def test_host_loopback_is_unreachable(listener):
    code = f"import socket; socket.create_connection({listener.getsockname()})"
    assert "ConnectionRefusedError" in py(code).stderr
    with pytest.raises(BlockingIOError):
        listener.accept()
    own = f"import socket; s = socket.create_server({listener.getsockname()}); "
    assert py(own + code).exit_code == 0


def test_there_is_no_interface_but_loopback():
    assert py("import socket; print([n for _, n in socket.if_nameindex()])").stdout == "['lo']\n"


def test_abstract_sockets_of_the_host_are_unreachable():
    name = f"\0jail-test-{os.getpid()}"
    code = f"import socket; socket.socket(socket.AF_UNIX).connect({name!r})"
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(name)
        server.listen()
        assert py(code).exit_code == 1
        assert subprocess.run([PYTHON, "-c", code]).returncode == 0


def test_host_processes_cannot_be_seen_or_signalled():
    with subprocess.Popen(["sleep", "60"]) as canary:
        try:
            assert sh(f"kill {canary.pid} || cat /proc/{canary.pid}/cmdline").exit_code != 0
            assert canary.poll() is None
        finally:
            canary.kill()
    assert sh("sleep 60 & kill $! && echo killed").stdout == "killed\n"


def test_signalling_its_own_group_does_not_reach_the_caller():
    command = [*JAIL, "run", "-p", "dev", "--", "sh", "-c", "kill -KILL 0"]
    assert subprocess.run(command, start_new_session=True).returncode == 137


def test_the_callers_stdin_pipe_is_only_read():
    def left_after(inside):
        script = f'printf "a\\nb\\n" | {{ "$@" run -p dev sh -c "{inside}"; cat; }}'
        return subprocess.check_output(["sh", "-c", script, "sh", *JAIL])

    assert left_after("read x") == b"b\n"
    assert b"forged" not in left_after("read x; read x; echo forged > /dev/stdin")
