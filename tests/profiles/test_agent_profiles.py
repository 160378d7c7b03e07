"""What the profiles for coding agents add, without the agents themselves."""

import os

import pytest
from support import eventually, git, make_repository, sh

import jail
from jail.features.covers.plan import dotenv

SECRET = "TOKEN=canary-secret\n"


def write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def test_untracked_env_files_read_as_empty_at_any_depth(ws):
    hidden = [".env.local", "api/.env", "a/b/c/.env.production", "odd\nname/.env"]
    shown = [".env.example", "api/.env.local.sample", ".envrc", "node_modules/x/.env", "b/.env/cfg"]
    for name in hidden + shown:
        write(ws / name, SECRET)
    for profile, expected in ("agent", shown), ("dev", hidden + shown):
        with jail.Jail(profile) as j:
            assert [name for name in hidden + shown if j.run(["cat", name]).stdout] == expected
    assert sh("cat api/.env", "agent", read=["api/.env"]).stdout == SECRET


def test_a_tracked_env_file_stays_as_git_needs_it(ws):
    write(ws / "api/.env.test", "PORT=1\n")
    make_repository(ws)
    git("config", "user.name", "Test")
    git("config", "user.email", "test@example.com")
    result = sh(
        "echo PORT=2 > api/.env.test && git commit -qam port && git checkout -q @~", "agent"
    )
    assert (result.exit_code, result.warnings) == (0, [])
    assert git("show", "main:api/.env.test") == "PORT=2\n"

    write(ws / "api/.env.test", SECRET)
    result = sh("cat api/.env.test; echo x >> README.md; git commit -qam readme", "agent")
    assert result.stdout == "" and git("show", "@:api/.env.test") == "PORT=1\n"
    assert f"--write {ws}/api/.env.test" in result.warnings[0]
    granted = sh("cat api/.env.test", "agent", write=["api/.env.test"])
    assert (granted.stdout, granted.warnings) == (SECRET, [])


@pytest.mark.parametrize(
    "trick",
    ["git add -f api/.env", "touch api/pyvenv.cfg", "mv api node_modules", "chmod 111 api"],
)
def test_one_run_cannot_uncover_an_env_file_for_the_next(ws, trick):
    make_repository(ws)
    write(ws / "api/.env", SECRET)
    sh(trick, "agent")
    result = sh("chmod 755 api; cat api/.env node_modules/.env; echo ran", "agent")
    (ws / "api").chmod(0o755)
    assert result.stdout == "ran\n"


def test_an_env_file_made_later_is_hidden_at_once_beside_a_template_and_else_next_time(ws):
    write(ws / "api/.env.example", "")
    (ws / "web").mkdir()
    with jail.Jail("agent") as j:
        write(ws / "api/.env", SECRET)
        write(ws / "web/.env", SECRET)
        assert j.run(["cat", "api/.env"]).stdout == b""
    assert sh("cat web/.env", "agent").stdout == ""


def test_a_save_on_the_host_does_not_hide_a_tracked_env_file_that_the_jail_has_edited(ws):
    write(ws / "api/.env.test", "PORT=1\n")
    make_repository(ws)
    with jail.Jail("agent") as j:
        j.run(["sh", "-c", "echo PORT=2 > api/.env.test"])
        write(ws / "clean.sh", "")
        git("config", "filter.tidy.clean", "./clean.sh")  # jail plans again, and protects that.
        assert eventually(lambda: j.run(["test", "-w", "clean.sh"]).exit_code)
        assert j.run(["cat", "api/.env.test"]).stdout == b"PORT=2\n"


def test_a_search_that_cannot_finish_names_a_fix_that_works(ws, monkeypatch):
    monkeypatch.setattr(dotenv, "MAX_FILES", 5)
    for number in range(8):
        write(ws / f"big/.env.{number}", SECRET)
    with pytest.raises(jail.SetupError, match=f"add --hide {ws}/big,"):
        sh("true", "agent")
    assert sh("true", "agent", hide=[ws / "big"]).exit_code == 0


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
    others = [write(home / path, SECRET) for path in (*SETTINGS.split(), f"{on_path}/../notes")]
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
