"""With --ssh-agent a command can list keys and sign, each time on record, and nothing more."""

import json
import os
import socket
import subprocess

import pytest
from sshd import public
from support import py, sh

import jail
from jail.features.audit.owner import Audit
from jail.features.network.owner import ssh_agent

CLIENT = """
import os, socket
def connect():
    agent = socket.socket(socket.AF_UNIX)
    agent.connect(os.environ["SSH_AUTH_SOCK"])
    return agent
def ask(agent, message):
    agent.sendall(len(message).to_bytes(4, "big") + message)
    return agent.recv(int.from_bytes(agent.recv(4), "big"))
"""
SIGN = "ssh-add -L > /tmp/key.pub; ssh-keygen -qY sign -n git -f /tmp/key.pub < README.md"


def held():
    return subprocess.run(["ssh-add", "-L"], capture_output=True, text=True).stdout


def records(home, action):
    lines = (home / ".local/state/jail/audit/audit.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if record["action"] == action]


def test_the_agent_only_lists_and_signs(sshd, ssh_key, home):
    assert sh("ssh-add -L").exit_code == 2
    change = "ssh-keygen -qt ed25519 -N '' -f /tmp/new; ssh-add -D; ssh-add /tmp/new"
    script = f"{change}; {SIGN}; ssh {sshd.url()} echo in"
    result = sh(script, ssh_agent=True, allow_host=[sshd.address])
    assert result.stdout.endswith("END SSH SIGNATURE-----\nin\n") and held() == public(ssh_key)
    assert [denial.reason for denial in result.denials] == [jail.Reason.NEVER] * 2
    fingerprint = subprocess.check_output(["ssh-add", "-l"], text=True).split()[1]
    assert [record["target"] for record in records(home, "sign")] == [
        f"{fingerprint} signature for git",
        f"{fingerprint} login as {sshd.user} to {sshd.address}",
    ]
    path = os.environ["SSH_AUTH_SOCK"]
    assert sh(change, write=[path], env={"SSH_AUTH_SOCK": path}).exit_code == 0
    assert public(ssh_key) not in held()


def test_no_other_request_reaches_the_agent(public_directory, monkeypatch):
    monkeypatch.setenv("SSH_AUTH_SOCK", path := f"{public_directory}/agent")
    code = """
agent = connect()
others = [bytes([kind]) + bytes(8) for kind in range(256) if kind != 13]
print({ask(agent, message) for message in others})
for start in (bytes(4), (2 ** 18 + 1).to_bytes(4, "big"), b"\\0\\0\\0\\2\\x0d\\xff"):
    (agent := connect()).sendall(start)
    print(agent.recv(9))
"""
    with socket.create_server(path, family=socket.AF_UNIX) as mock:
        assert py(CLIENT + code, ssh_agent=True).stdout == "{b'\\x05'}\n" + "b''\n" * 3
        for _ in range(5):  # The first only checked that an agent is running.
            with mock.accept()[0] as connection:
                assert connection.recv(9) == b""


def test_further_connections_wait(ssh_key):
    code = f"""
import select
first = [connect() for _ in range({ssh_agent.MAX_CONNECTIONS})]
print({{ask(agent, b"\\x0b")[0] for agent in first}})
(late := connect()).sendall(b"\\0\\0\\0\\1\\x0b")
print(select.select([late], [], [], 0.3)[0])
first[0].close()
print(late.recv(5)[4])
"""
    assert py(CLIENT + code, ssh_agent=True).stdout == "{12}\n[]\n12\n"


def test_no_signature_without_a_record(ssh_key, monkeypatch):
    def write(self, action, *arguments, real=Audit.write, **more):
        if action == "sign":
            raise jail.SetupError("the disk is full")
        real(self, action, *arguments, **more)

    assert "SIGNATURE" in sh(SIGN, ssh_agent=True).stdout
    monkeypatch.setattr(Audit, "write", write)
    assert "SIGNATURE" not in sh(SIGN, ssh_agent=True).stdout


def test_the_socket_and_the_settings_cannot_be_replaced(ssh_key):
    script = """for path in $SSH_AUTH_SOCK /etc/ssh/ssh_config; do
        rm -f $path || mv $path /tmp/x || ln -sf /tmp/x $path || chmod 0 $path || echo kept
    done; ssh-add -L"""
    assert sh(script, ssh_agent=True).stdout == "kept\nkept\n" + public(ssh_key)


def test_a_link_that_a_jail_could_repoint_is_not_followed(ssh_key, ws, home, monkeypatch):
    for link in (home / "agent", ws / "agent"):
        link.symlink_to(os.environ["SSH_AUTH_SOCK"])
    monkeypatch.setenv("SSH_AUTH_SOCK", str(home / "agent"))
    assert sh("ssh-add -L", ssh_agent=True).stdout == public(ssh_key)
    monkeypatch.setenv("SSH_AUTH_SOCK", str(ws / "agent"))
    with pytest.raises(jail.SetupError, match="could have replaced"):
        sh("true", ssh_agent=True)


def test_no_key_secret_or_command_enters_the_jail(sshd, ssh_key, home):
    (home / ".ssh/config").write_text(
        "# canary\nHost alias # canary\nIdentityFile ~/.ssh/id_ed25519\nSetEnv TOKEN=canary\n"
        "LocalCommand canary\nProxyCommand canary\nRemoteCommand canary\nPKCS11Provider canary\n"
        "KnownHostsCommand canary\nForwardAgent yes\nUserKnownHostsFile ~/.ssh/id_ed25519\n"
        'Match exec "canary"\nUser canary\n'
    )
    (home / ".ssh/known_hosts").write_text(f"# canary\n{sshd.known_host.strip()} canary\n")
    everything = "env; grep -rh '' /etc/ssh ~/.ssh"
    seen = sh(everything, ssh_agent=True).stdout
    assert "alias\n" in seen and public(ssh_key).split()[1] in seen and "[localhost]" in seen
    assert "canary" not in seen and "ForwardAgent" not in seen
    assert not any(line in seen for line in ssh_key.read_text().splitlines()[3:])
    seen = sh(everything, allow_host=[sshd.address]).stdout
    assert "alias\n" not in seen and "AAAA" not in seen


@pytest.mark.parametrize(("answer", "outcome"), [(True, "approved"), (False, "declined")])
def test_the_answer_about_a_signature_is_recorded(ssh_key, home, answer, outcome):
    sh(SIGN, "agent", ssh_agent=True)
    assert records(home, "approval") == []
    assert ("SIGNATURE" in sh(SIGN, "agent", confirm=lambda _: answer).stdout) == answer
    assert [record["outcome"] for record in records(home, "approval")] == [outcome]


def test_each_kind_of_refusal_raises_its_own_alert(ssh_key):
    alerts = []
    script = "ssh-keygen -qt ed25519 -N '' -f /tmp/new; ssh-add -D; ssh-add -D; ssh-add /tmp/new"
    sh(script, ssh_agent=True, on_alert=alerts.append)
    assert [alert["rule"].rpartition("not ")[2] for alert in alerts] == ["remove keys", "add a key"]


def test_granting_the_whole_agent_once_does_not_make_it_untrusted(ssh_key):
    path = os.environ["SSH_AUTH_SOCK"]
    sh("ssh-add -L", write=[path], env={"SSH_AUTH_SOCK": path}, check=True)
    assert sh("ssh-add -L", ssh_agent=True).stdout == public(ssh_key)
