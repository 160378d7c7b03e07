"""What the profiles for coding agents add, without the agents themselves."""

import os

import pytest
from support import sh

import jail


def write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


# The program, a file that it needs, and the link on PATH.
NPM = ".npm-global/lib/node_modules/@maker/tool"
NVM = ".nvm/versions/node/v22.0.0"
RELEASE = ".codex/packages/standalone/releases/1.0"
INSTALLS = {
    "npm": ("claude", f"{NPM}/bin/cli", f"{NPM}/data", ".npm-global/bin"),
    "nvm": ("gemini", f"{NVM}/lib/node_modules/t/cli", f"{NVM}/lib/node_modules/t/d", f"{NVM}/bin"),
    "hoisted": ("codex", ".bun/node_modules/t/cli", ".bun/node_modules/t-linux/d", ".bun/bin"),
    "native-claude": ("claude", ".local/share/claude/versions/1.0", None, ".local/bin"),
    "native-codex": ("codex", f"{RELEASE}/bin/codex", f"{RELEASE}/codex-path/rg", ".local/bin"),
}
SETTINGS = (
    ".claude/.credentials.json .codex/auth.json .gemini/oauth_creds.json .npm-global/etc/npmrc"
)


@pytest.mark.parametrize("kind", INSTALLS)
def test_the_program_runs_however_it_was_installed_without_its_settings(
    kind, home, monkeypatch, profile
):
    name, program, needed, on_path = INSTALLS[kind]
    others = [
        write(home / path, "canary-secret") for path in (*SETTINGS.split(), f"{on_path}/../notes")
    ]
    needed_path = write(home / needed, "") if needed else "/dev/null"
    target = write(home / program, f"#!/bin/sh\ncat {needed_path} && echo started", 0o755)
    if kind == "native-codex":
        (current := home / ".codex/packages/standalone/current").symlink_to(home / RELEASE)
        target = current / "bin/codex"
    (home / on_path / name).symlink_to(os.path.relpath(target, home / on_path))
    monkeypatch.setenv("PATH", f"{home / on_path}:{os.environ['PATH']}")
    script = f"{name}; cat {' '.join(map(str, others))}; mkdir -p ~/.{name}/new && echo saved"
    assert sh(script, name).stdout == "started\nsaved\n"
    bare = "files.toolchains = false"
    assert sh(name, profile(f'{bare}\nfiles.tools = ["{name}"]')).stdout == "started\n"
    assert "started" not in sh(f"{home / on_path / name}", profile(bare)).stdout


def test_a_link_that_a_jail_planted_on_path_grants_nothing(ws, secret, monkeypatch):
    secret.chmod(0o755)
    monkeypatch.setenv("PATH", f"{ws}/bin:{os.environ['PATH']}")
    assert sh(f"mkdir bin && ln -s {secret} bin/claude", "claude").exit_code == 0
    assert sh(f"cat {secret}", "claude").stdout == ""


def test_an_optional_credential_applies_only_while_it_has_a_value(serve, profile, monkeypatch):
    api = serve(tls=True)
    path = profile(f'[[network.credentials]]\nenv = "KEY"\nhosts = ["{api.host}"]\noptional = true')
    script = f'echo "${{KEY-unset}}"; curl -s -H "X-Key: $KEY" {api.url}/hello'
    monkeypatch.setenv("KEY", "")
    assert sh(script, path).stdout == "unset\n" and api.seen == []
    monkeypatch.setenv("KEY", "canary-key")
    assert sh(script, path).stdout == "jail-placeholder-KEY-value\nhello"
    assert api.seen[0][2]["X-Key"] == "canary-key"


def test_a_profile_puts_read_only_files_into_etc(profile):
    path = profile('[files.etc]\n"tool/config" = "on"')
    assert sh("echo off > /etc/tool/config; cat /etc/tool/config", path).stdout == "on"


@pytest.mark.parametrize("name", ["passwd", "gitconfig", "ssl/certs/x", "../x", "/x", "a//b"])
def test_a_file_in_etc_can_neither_replace_one_nor_leave_it(profile, name):
    with pytest.raises(jail.ProfileError, match=r"files\.etc"):
        sh("true", profile(f'[files.etc]\n"{name}" = ""'))
