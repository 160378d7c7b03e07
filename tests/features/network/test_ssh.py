"""ssh and what builds on it work in a jail as they do outside, or the user is told why not."""

import os
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from sshd import make_key, public, running_agent, running_sshd
from support import git, make_repository, need, sh

import jail

COMMIT = "echo more >> README.md; git commit -qam next"


def granted(sshd, script, **more):
    return sh(script, allow_host=[sshd.address], ssh_agent=True, **more)


def alias(sshd, more=""):
    return f"Host box\n HostName localhost # mine\n Port={sshd.port}\n{more}\n"


def test_git_pushes_and_clones(sshd, ws, tmp_path):
    make_repository(ws)
    git("init", "-q", "--bare", "-b", "main", bare := tmp_path / "bare")
    result = granted(sshd, f"git push -q {sshd.url(bare)} main && git clone -q {sshd.url(bare)} c")
    assert (result.exit_code, result.stderr, result.denials) == (0, "", [])
    assert git("rev-parse", "main", cwd=bare) == git("rev-parse", "HEAD", cwd=ws / "c")


def test_files_are_copied_whole_and_the_status_comes_back(sshd, home, ws):
    need(shutil.which("rsync"), "rsync")
    (home / ".ssh/config").write_text(alias(sshd))
    (ws / "data").write_bytes(data := os.urandom(3 << 20))
    far = sshd.directory
    script = f"""set -e
        scp -q data box:{far}/one
        echo get {far}/one two | sftp -qb - box >/dev/null
        rsync -e ssh two box:{far}/three
        ssh box 'cat - {far}/three; exit 7' < data > four"""
    result = granted(sshd, script)
    assert (result.exit_code, result.stderr) == (7, "")
    assert (ws / "four").read_bytes() == data * 2


@pytest.fixture
def remote(sshd, home, internet):
    """The address of `box`, once that stands for another machine."""
    (home / ".ssh/config").write_text(alias(sshd).replace("localhost", "box.test"))
    (home / ".ssh/known_hosts").write_text(sshd.known_host.replace("localhost", "box.test"))
    return f"box.test:{sshd.port}"


def test_a_refusal_names_the_option_that_lifts_it(remote):
    result = sh("ssh box true", allow_host=["box.test:1"], ssh_agent=True)
    assert result.exit_code == 255 and result.denials[0].fix == ("--allow-host", remote)
    assert sh("ssh box true", allow_host=[remote], ssh_agent=True).exit_code == 0


def test_for_the_hosts_loopback_a_hint_names_it(sshd, cli, home):
    (home / ".ssh/config").write_text(alias(sshd))
    result = sh("ssh box true", allow_host=["localhost:1"], ssh_agent=True)
    assert result.exit_code == 255 and result.hints[0].target == sshd.address
    option = result.hints[0].fix
    assert cli("run", "-p", "dev", "--ssh-agent", *option, "ssh", "box", ":").returncode == 0


def test_a_jail_without_network_names_that_option_too():
    result = sh("ssh git@example.com")
    assert result.exit_code == 255 and result.hints[0].fix == ("--allow-host", "example.com:22")


def test_ask_works(sshd, remote):
    asked = []
    result = sh("ssh box echo in", ssh_agent=True, ask=lambda *where: asked.append(where) or True)
    assert (result.stdout, asked) == ("in\n", [("box.test", sshd.port)])


def test_a_forwarded_port_works(sshd):
    assert sh(f"ssh {sshd.url()} echo in", ssh_agent=True, allow_port=[sshd.port]).stdout == "in\n"


def test_under_an_allowlist_ssh_needs_no_other_program(sshd, cli):
    options = ["--allow-exec", "ssh", "--allow-host", sshd.address, "--ssh-agent"]
    command = ["ssh", sshd.url(), "echo", "in"]
    assert cli("run", "-p", "review", *options, *command).stdout == "in\n"


def test_includes_and_identities_only_pick_the_same_key(sshd, home, ssh_key, monkeypatch):
    work = make_key(home / ".ssh/work")
    keys = f'command="echo default" {public(ssh_key)}command="echo work" {public(work)}'
    (sshd.directory / "authorized_keys").write_text(keys)
    Path(f"{work}.pub").unlink()
    (home / ".ssh/conf.d").mkdir()
    (home / ".ssh/conf.d/box").write_text(alias(sshd, ' IdentityFile "~/.ssh/work"'))
    (home / ".ssh/config").write_text("Include conf.d/*\nIdentitiesOnly yes\n")
    for order in ((ssh_key, work), (work, ssh_key)):
        with running_agent(*order) as path:
            monkeypatch.setenv("SSH_AUTH_SOCK", path)
            result = granted(sshd, f"ssh -T box; ssh -T {sshd.url()}")
        assert (result.stdout, result.stderr) == ("work\ndefault\n", "")


@pytest.mark.parametrize(
    ("setting", "file"),
    [
        ("~/.ssh/%h", "localhost"),
        ("%d/.ssh/%n/id_%r.pub", "box/id_{user}"),
        ("${KEYS}/%u-%p", "{user}-{port}"),
        ("~/.ssh/100%%", "100%"),
    ],
)
def test_tokens_pick_the_key_that_they_pick_outside(sshd, home, monkeypatch, setting, file):
    key = make_key(home / ".ssh" / file.format(**sshd._asdict()))
    (sshd.directory / "authorized_keys").write_text(public(key))
    subprocess.run(["ssh-add", "-q", key], check=True)
    monkeypatch.setenv("KEYS", f"{home}/.ssh")
    (home / ".ssh/known_hosts").rename(home / ".ssh/hosts-localhost")
    more = f"IdentitiesOnly yes\nIdentityFile {setting}\nUserKnownHostsFile ~/.ssh/hosts-%h"
    (home / ".ssh/config").write_text(alias(sshd, more))
    result = granted(sshd, "ssh box echo in")
    assert (result.stdout, result.stderr, result.warnings) == ("in\n", "", [])


def test_a_token_that_differs_in_the_jail_is_named(sshd, home):
    (home / ".ssh/config").write_text("IdentityFile ~/.ssh/%C\n")
    assert "%C" in granted(sshd, "true").warnings[0]


def test_a_jump_host_works(sshd, home):
    jump = f"Host inner\n HostName localhost\n Port {sshd.port}\n ProxyJump box\n"
    (home / ".ssh/config").write_text(alias(sshd, " ProxyJump none") + jump)
    assert granted(sshd, "ssh inner echo in").stdout == "in\n"


@pytest.mark.parametrize(
    ("settings", "said"),
    [("ProxyCommand true", "a ProxyCommand"), ("Match exec true\nPort 2", "a Match section")],
)
def test_a_failure_says_what_was_left_out(sshd, home, settings, said):
    (home / ".ssh/config").write_text(f"{settings}\nHost box\nHostName localhost\n")
    result = granted(sshd, "ssh box")
    assert "localhost port 22" in result.stderr and said in result.warnings[0]


def test_a_value_that_cannot_be_copied_is_named(sshd, home):
    (home / ".ssh/config").write_text('Host box\nUser "two words"\n')
    result = granted(sshd, "ssh -G -o User=given box")
    assert "ssh setting `user` is not used" in result.warnings[0]
    assert "user given\n" in result.stdout


def test_settings_that_a_jail_could_have_written_are_not_used(sshd, home, ws):
    (ws / "config").write_text(alias(sshd))
    (home / ".ssh/config").symlink_to(ws / "config")
    result = granted(sshd, "ssh -G box")
    assert "hostname box\n" in result.stdout and ".ssh/config is not used" in result.warnings[0]


def test_an_unknown_or_changed_host_key_stops_the_login(sshd, home, ssh_key):
    login, known = f"ssh {sshd.url()} echo in", home / ".ssh/known_hosts"
    for entry in ("", f"[localhost]:{sshd.port} {public(ssh_key)}"):
        known.write_text(entry)
        result = granted(sshd, login)
        assert result.stdout == "" and "Host key verification failed" in result.stderr
    known.write_text(sshd.known_host + f"other {public(ssh_key)}" * 12000)
    subprocess.run(["ssh-keygen", "-Hf", known], check=True, capture_output=True)
    result = granted(sshd, login)
    assert (result.stdout, result.stderr) == ("in\n", "")


def test_a_key_for_one_destination_stays_so(sshd, ssh_key, home, tmp_path):
    subprocess.run(["ssh-add", "-qD"], check=True)
    known, only = home / ".ssh/known_hosts", tmp_path / "only"
    only.write_text(f"box {sshd.known_host.partition(' ')[2]}")
    subprocess.run(["ssh-add", "-qH", only, "-h", "box", ssh_key], check=True)
    with running_sshd(tmp_path / "other", ssh_key) as other:
        known.write_text(sshd.known_host + other.known_host)
        script = f"ssh {sshd.url()} echo first; ssh {other.url()} echo other"
        result = sh(script, allow_host=[sshd.address, other.address], ssh_agent=True)
    assert result.stdout == "first\n"


@pytest.mark.parametrize("is_stale", [False, True])
def test_with_no_agent_the_option_fails_but_a_profile_starts(
    sshd, profile, monkeypatch, public_directory, cli, is_stale
):
    monkeypatch.setenv("SSH_AUTH_SOCK", path := f"{public_directory}/agent")
    if is_stale:
        with socket.socket(socket.AF_UNIX) as ended:
            ended.bind(path)
    with pytest.raises(jail.SetupError, match="no agent is running"):
        sh("true", ssh_agent=True)
    lenient = profile(f'[network]\nssh_agent = true\nallow = ["{sshd.address}"]')
    assert cli("run", "-p", lenient, "true").stderr == ""
    done = cli("run", "-p", lenient, "ssh", sshd.url(), "true")
    assert done.returncode == 255 and "ssh-add" in done.stderr
    assert sh("echo $SSH_AUTH_SOCK", lenient, ssh_agent=False).stdout == "\n"


def test_a_named_jail_logs_in(sshd, cli):
    options = ["-p", "dev", "--ssh-agent", "--allow-host", sshd.address]
    assert cli("start", *options, "--name", "ssh", "--idle", "1m").returncode == 0
    try:
        assert cli("exec", "ssh", "--", "ssh", sshd.url(), "echo", "in").stdout == "in\n"
    finally:
        cli("stop", "ssh")


@pytest.mark.skipif(os.getuid() != 0, reason="--user needs root")
def test_another_user_logs_in(sshd, public_directory):
    result = granted(sshd, f"ssh {sshd.url()} echo in", user="nobody", workspace=public_directory)
    assert (result.stdout, result.stderr) == ("in\n", "")


@pytest.fixture
def signing(ssh_key, home, ws):
    make_repository(ws)
    (home / "signers").write_text(f"ada@example.com {public(ssh_key)}")
    (home / ".gitconfig").write_text(
        "[user]\nname = Ada\nemail = ada@example.com\nsigningKey = ~/.ssh/id_ed25519\n"
        '[gpg]\nformat = ssh\n[gpg "ssh"]\nallowedSignersFile = ~/signers\n'
        "[commit]\ngpgSign = true\n[tag]\ngpgSign = true\n"
    )


@pytest.mark.parametrize("scope", ["--global", "--local"])
@pytest.mark.parametrize("form", ["private", "private alone", "public", "literal"])
def test_commits_and_tags_are_signed(signing, ssh_key, form, scope):
    forms = {"public": f"{ssh_key}.pub", "literal": f"key::{public(ssh_key).strip()}"}
    git("config", scope, "user.signingKey", forms.get(form, ssh_key))
    if form == "private alone":
        Path(f"{ssh_key}.pub").unlink()
    result = sh(f"{COMMIT}; git tag -m one v1", ssh_agent=True)
    assert (result.exit_code, result.warnings, result.denials) == (0, [], [])
    git("verify-commit", "HEAD")
    git("verify-tag", "v1")


def test_the_hints_about_signing_work(signing, ssh_key, cli, tmp_path, monkeypatch):
    option = shlex.split(sh(COMMIT).stderr.partition(", add ")[2].partition(":")[0])
    assert cli("run", "-p", "dev", *option, "sh", "-c", COMMIT).stderr == ""
    git("verify-commit", "HEAD")
    with running_agent(make_key(tmp_path / "other")) as path:
        monkeypatch.setenv("SSH_AUTH_SOCK", path)
        with jail.Jail("dev", ssh_agent=True) as j:
            result = j.run(["sh", "-c", COMMIT])
            assert result.exit_code != 0 and "`ssh-add` that key" in result.warnings[0]
            subprocess.run(["ssh-add", "-q", ssh_key], check=True)
            assert j.run(["sh", "-c", COMMIT]).exit_code == 0
    assert "no agent is running" in sh(COMMIT).stderr
