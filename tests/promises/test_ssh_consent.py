"""The user's key signs only for a server that the user allowed, or after a yes."""

import base64
import os
import subprocess
import time

import pytest
from sshd import make_key, public, running_sshd
from support import git, make_repository, sh
from terminal import COMMAND

from jail.features.network.owner.ssh_servers import HostKey, KnownAs, proven_host_key
from jail.policy.hosts import Destination

COMMIT = "git commit -q --allow-empty -m next"


@pytest.fixture
def signing(ssh_key, home, ws):
    make_repository(ws)
    (home / ".gitconfig").write_text(
        "[user]\nname = Ada\nemail = ada@example.com\nsigningKey = ~/.ssh/id_ed25519\n"
        "[gpg]\nformat = ssh\n[commit]\ngpgSign = true\n"
    )


def signed_commits():
    return git("log", "--format=raw").count("BEGIN SSH SIGNATURE")


@pytest.mark.parametrize("name", ["agent", "claude"])
def test_with_nobody_to_ask_a_commit_fails_and_the_fix_is_named(signing, cli, name):
    done = cli("run", "-p", name, *COMMIT.split(), start_new_session=True)
    assert done.returncode != 0 and "--ssh-agent" in done.stderr and not signed_commits()
    assert cli("run", "-p", name, "--ssh-agent", *COMMIT.split()).returncode == 0
    assert signed_commits() == 1


def test_a_profile_that_never_asks_has_git_name_the_fix(signing, profile):
    assert "add --ssh-agent" in sh(COMMIT, profile("network.ssh_agent = true")).stderr


@pytest.mark.parametrize("route", ["run -p agent", "exec work"])
def test_a_commit_is_a_question(signing, terminal, named, route):
    if route == "exec work":
        named("-p", "agent")
    terminal.type(f"{COMMAND} {route} sh -c 'for n in 1 2 3 4; do {COMMIT}; done'\n")
    for answer in "nya":
        terminal.expect(r"signature for git\? \(a = always in this jail\) \[y/N\] ")
        terminal.type(f"{answer}\n")
    assert "y/N" not in terminal.expect("outer> ") and signed_commits() == 3


def test_the_option_allows_no_other_signature(ssh_key):
    sign = "ssh-add -L > /tmp/k.pub; ssh-keygen -qY sign -n {} -f /tmp/k.pub < README.md"
    assert "SIGNATURE" in sh(sign.format("git"), ssh_agent=True).stdout
    for script in (sign.format("file"), "ssh-add -L > /tmp/k.pub; ssh-add -T /tmp/k.pub"):
        result = sh(script, ssh_agent=True)
        assert result.exit_code != 0 and "--ask" in result.denials[0].hint


def test_a_server_behind_an_allowed_one_must_be_allowed_too(sshd, ssh_key, home, tmp_path):
    with running_sshd(tmp_path / "inner", ssh_key) as inner:
        with open(home / ".ssh/known_hosts", "a") as known:
            known.write(inner.known_host)
        config = sshd.directory / "config"
        config.write_text(f"PermitOpen {inner.address}\n{config.read_text()}")
        login = f"ssh -oBatchMode=yes -J {sshd.address} {inner.url()} echo in"
        result = sh(login, "agent", allow_host=[sshd.address])
        assert result.stdout == "" and result.denials[0].fix == ("--allow-host", inner.address)
        assert sh(login, "agent", allow_host=[sshd.address, inner.address]).stdout == "in\n"


def test_a_host_key_that_only_the_jail_accepts_is_a_question(sshd, home, terminal):
    (home / ".ssh/known_hosts").write_text("")
    login = f"ssh -oBatchMode=yes -oStrictHostKeyChecking=accept-new {sshd.url()} echo in$?"
    for _ in range(2):  # The second run finds the key in the jail's own home.
        result = sh(login, "agent", allow_host=[sshd.address])
        assert result.stdout == "" and "once outside" in result.denials[0].hint
    terminal.type(f"{COMMAND} run -p agent --allow-host {sshd.address} {login}\n")
    terminal.expect(r"to the server with the key SHA256:.*\[y/N\] ")
    terminal.type("y\n")
    terminal.expect("in0")


@pytest.mark.parametrize("kind", ["rsa", "ecdsa", "certificate"])
def test_each_kind_of_host_key_is_recognised(sshd, home, tmp_path, kind):
    key, known = sshd.directory / "host_key", home / ".ssh/known_hosts"
    if kind == "certificate":
        if "TEST_GUEST" in os.environ:  # Debian 12's own is older than what setup.cfg asks for.
            pytest.importorskip("cryptography", minversion="40")
        authority = make_key(tmp_path / "authority")
        certify = ["ssh-keygen", "-qhs", authority, "-I", "host", "-n", "localhost", f"{key}.pub"]
        subprocess.run(certify, check=True)
        with open(sshd.directory / "config", "a") as config:
            config.write(f"HostCertificate {key}-cert.pub\n")
        known.write_text(f"@cert-authority [local*]:* {public(authority)}")
    else:
        key.unlink()
        subprocess.run(["ssh-keygen", "-qt", kind, "-N", "", "-f", key], check=True)
        known.write_text(sshd.known_host)
    assert sh(f"ssh {sshd.url()} echo in", "agent", allow_host=["localhost:*"]).stdout == "in\n"


def test_a_binding_counts_only_for_the_session_that_the_host_key_signed(tmp_path):
    from cryptography.hazmat.primitives.serialization import load_ssh_private_key

    def strings(*each):
        return b"".join(len(string).to_bytes(4) + string for string in each)

    key, session = make_key(tmp_path / "host"), os.urandom(32)
    signature = strings(b"ssh-ed25519", load_ssh_private_key(key.read_bytes(), None).sign(session))
    encoded = public(key).split()[1]
    binding = strings(base64.b64decode(encoded), session, signature) + b"\0"
    assert proven_host_key(binding, session, time.time()) == HostKey(encoded)
    assert proven_host_key(binding, os.urandom(32), time.time()) is None
    for length in range(len(binding) - 1):
        assert proven_host_key(binding[:length], session, time.time()) is None


@pytest.mark.parametrize(
    ("entries", "is_known"),
    [
        ("other,Git.example.com t KEY", True),
        ("*.example.com t KEY", True),
        ("*.example.com,!git.* t KEY", False),
        ("[git.example.com]:2222 t KEY", False),
        ("git.example.com t OTHER", False),
        ("git.example.com t KEY\n@revoked * t KEY", False),
        ("@cert-authority * t KEY", False),
        ("@cert-authority * t AUTHORITY", False),  # The certificate is for another name.
        ("|1|broken t KEY", False),
    ],
)
def test_known_hosts_are_read_as_ssh_reads_them(entries, is_known):
    known = KnownAs(entries, HostKey("KEY", "AUTHORITY", ("www.example.com",)))
    assert known.is_key_of(Destination("git.example.com", 22)) == is_known
