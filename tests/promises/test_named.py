"""The promises of named jails: who can use one, what a client can add, and its owner's death."""

import contextlib
import json
import os
import socket
import subprocess

import pytest
from support import JAIL, LANDLOCK_CALLS, PYTHON, eventually, have_ended, lacking, marker, sleeping

import jail
from jail.client.driver import drive
from jail.features.named.client.remote import RemoteLink
from jail.features.named.storage import names
from jail.protocol.client import Run
from jail.protocol.launcher import OpenSocket

# A client's half of the handshake, without its checks of the owner.
JOIN = """
import os, socket, sys
s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
os.chdir(os.path.dirname(sys.argv[1]) or '.')  # The whole path may be too long for a socket.
s.connect(os.path.basename(sys.argv[1]))
s.recv(64)
socket.send_fds(s, [b"hello"], [os.open("/proc/self/ns/pid", os.O_RDONLY)])
print(s.recv(64).decode() or "refused")
"""


def refusals(cli):
    found = map(json.loads, cli("audit", "show", "--json").stdout.splitlines())
    return [record["target"] for record in found if record["action"] == "client"]


def test_no_jail_can_use_a_named_jail(named, cli, home):
    (home / ".local").mkdir()
    named("--read", home / ".local")
    path = f"{names.directory()}/work.sock"
    assert "FileNotFoundError" in cli("exec", "work", PYTHON, "-Ic", JOIN, path).stderr
    os.link(path, "exposed")  # With that and no Landlock, only the owner's check is left.
    join = [PYTHON, "-Ic", JOIN, "exposed"]
    assert cli("run", "-p", "dev", *join, under=lacking(*LANDLOCK_CALLS)).stdout == "refused\n"
    assert len(refusals(cli)) == 1
    assert subprocess.check_output(join, text=True) == "welcome\n"


def test_the_socket_is_closed_to_other_users(named):
    named(umask=0)
    modes = [os.stat(f"{names.directory()}/{name}").st_mode for name in ("", "work.sock")]
    assert [mode & 0o777 for mode in modes] == [0o700, 0o600]


@pytest.mark.skipif(os.getuid() != 0, reason="being another user needs root")
def test_another_user_is_refused_even_at_an_open_socket(named, cli, ws):
    named()
    os.link(f"{names.directory()}/work.sock", "exposed")
    os.chmod("exposed", 0o666)
    ws.chmod(0o755)
    join = [PYTHON, "-Ic", JOIN, "exposed"]
    assert subprocess.check_output(join, text=True, user=65534) == "refused\n"
    assert refusals(cli)[0].endswith("of uid 65534")
    assert subprocess.check_output(join, text=True) == "welcome\n"


def test_no_client_can_widen_a_grant(named, cli, secret):
    named()
    assert cli("exec", "--read", secret, "work", "cat", secret).returncode == 125
    assert cli("exec", "--cwd", secret.parent, "work", "cat", "secret").returncode == 125
    assert cli("start", "-p", "dev", "--read", secret, "--name", "work").returncode == 125
    assert cli("exec", "work", "cat", secret).returncode == 1
    with contextlib.closing(RemoteLink("work", print)) as link, contextlib.ExitStack() as opened:

        def run(stderr, **more):
            with link.start(Run([b"touch", b"ran"], **more), stderr) as command:
                drive(command)
                return command.finish(b"", b"").exit_code

        os.mkfifo(fifo := secret.with_name("fifo"))
        streams = [os.open(secret.parent, os.O_RDONLY), os.open(secret, os.O_RDWR)]
        streams += [os.open(fifo, os.O_RDWR), *os.openpty(), socket.socket(socket.AF_UNIX).detach()]
        for fd in streams:
            opened.callback(os.close, fd)
            with pytest.raises(jail.ProfileError, match="must be pipes"):
                run([fd])
        with pytest.raises(TypeError, match="cannot ask this jail for"):
            link.request(OpenSocket(2))  # A message for the launcher.
        assert not os.path.exists("ran")
        assert run([], code=(compile("raise SystemExit(9)", "", "exec"), None), last=True) == 0
        assert os.path.exists("ran") and run([]) == 0
    named("--read", secret, name="granted")
    assert cli("exec", "granted", "cat", secret).stdout == "canary-secret"


def test_killing_the_owner_ends_the_jail_and_frees_the_name(named, cli):
    owner, daemon, mark = named(), marker(), marker()
    cli("exec", "work", "sh", "-c", f"touch /tmp/old; setsid sleep {daemon} &")
    streams = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen([*JAIL, "exec", "work", "sleep", mark], **streams) as client:
        assert eventually(lambda: sleeping(mark) and sleeping(daemon))
        family = [owner, *owner.children(recursive=True)]
        owner.kill()
        assert b"its owner died" in client.stderr.read() and client.wait() == 137
    assert eventually(lambda: have_ended(family))
    assert "no jail named work" in cli("exec", "work", "true").stderr
    named()
    assert cli("exec", "work", "test", "-e", "/tmp/old").returncode == 1
