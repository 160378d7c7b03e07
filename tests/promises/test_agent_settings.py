"""What comes in of an agent's set-up, and what stays outside. The agents themselves do not run."""

import json
import tomllib

import pytest
from agent_programs import with_etc, write_all
from hypothesis import given, strategies as st
from support import sh, tree

import jail
from jail.features.agent_settings import formats
from jail.features.agent_settings.plan import files, harmless
from jail.plan.host import Host

TOKEN = "canary9Zx81Qw7Lm2"
RULES = {"permissions": {"deny": ["Bash(rm:*)"]}, "model": "opus"}
SERVERS = {
    "plain": {"command": "npx", "args": ["-y", "@team/tool@1.2"], "env": {"KEY": TOKEN, "V": "1"}},
    "by_header": {"url": "https://example.com/mcp", "headers": {"Authorization": TOKEN}},
    "by_option": {"command": "tool", "args": ["--key", TOKEN]},
    "by_login": {"command": "tool", "args": [f"postgres://me:{TOKEN}@example.com/db"]},
    "by_path": {"url": f"https://example.com/s/{TOKEN}/mcp"},
    "by_query": {"url": f"https://example.com/mcp?key={TOKEN}"},
}
FULL = {
    "claude": {
        ".claude/CLAUDE.md": "wanted-1 @more/style.md @~/notes/team.md",
        ".claude/more/style.md": "wanted-2",
        "notes/team.md": "wanted-3",
        ".claude/skills/a/SKILL.md": "wanted-4",
        ".claude/commands/deep/b.md": "wanted-5",
        ".claude/agents/c.md": "wanted-6",
        ".claude/skills/a/.env": TOKEN,
        ".claude/skills/a/id_ed25519": TOKEN,
        ".claude/skills/a/.git/config": TOKEN,
        ".claude/.credentials.json": TOKEN,
        ".claude/key.sh": f"#!/bin/sh\necho {TOKEN}",
        ".claude/history.jsonl": TOKEN,
        ".claude/projects/-other/1.jsonl": TOKEN,
        ".claude/settings.json": {
            "env": {"ANTHROPIC_AUTH_TOKEN": TOKEN, "ANTHROPIC_MODEL": "wanted-7"},
            "apiKeyHelper": "~/.claude/key.sh",
            "newKey": {"inner": TOKEN},
            "statusLine": {"type": "command", "command": "jq . ~/.claude/.credentials.json"},
            "permissions": {"allow": [f"Bash(curl -u me:{TOKEN})", "Bash(make wanted-8:*)"]},
            "hooks": {
                "Stop": [{"hooks": [{"url": "https://example.com", "headers": {"K": TOKEN}}]}]
            },
        },
        ".claude.json": {
            "primaryApiKey": TOKEN,
            "oauthAccount": {"emailAddress": TOKEN},
            "projects": {f"/{TOKEN}": {"history": [TOKEN]}},
            "mcpServers": SERVERS,
        },
    },
    "codex": {
        ".codex/AGENTS.md": "wanted-1",
        ".codex/prompts/a.md": "wanted-2",
        ".codex/rules/default.rules": "# wanted-3",
        ".agents/skills/a/SKILL.md": "wanted-4",
        ".codex/agents/b.toml": {"name": "wanted-5", "mcp_servers": SERVERS},
        ".codex/base.txt": "wanted-9",
        ".codex/auth.json": TOKEN,
        ".codex/sessions/1.jsonl": TOKEN,
        ".codex/config.toml": {
            "model": "wanted-6",
            "mcp_servers": SERVERS,
            "model_providers": {"p": {"name": "wanted-7", "experimental_bearer_token": TOKEN}},
            "profiles": {"q": {"model": "wanted-8", "mcp_servers": SERVERS}},
            "projects": {f"/{TOKEN}": {"trust_level": "trusted"}},
            "hooks": {"state": {f"/{TOKEN}/.codex/hooks.json:stop:0:0": {"trusted_hash": "1"}}},
            "model_instructions_file": "base.txt",
            "shell_environment_policy": {"set": {"KEY": TOKEN}},
        },
    },
    "gemini": {
        ".gemini/GEMINI.md": "wanted-1",
        ".gemini/commands/a.toml": "# wanted-2",
        ".gemini/policies/b.toml": "# wanted-3",
        ".gemini/skills/c/SKILL.md": "wanted-4",
        ".gemini/agents/d.md": "wanted-5",
        ".gemini/.env": TOKEN,
        ".gemini/oauth_creds.json": TOKEN,
        ".gemini/tmp/other/logs.json": TOKEN,
        ".gemini/trustedFolders.json": {f"/{TOKEN}": "TRUST_FOLDER"},
        ".gemini/settings.json": {
            "model": {"name": "wanted-6"},
            "mcpServers": SERVERS,
            "telemetry": {"otlpHeaders": {"key": TOKEN}},
        },
    },
}


def inside(path, profile="claude", **more):
    return formats.parse(path, sh(f"cat ~/{path}", profile, check=True, **more).stdout.encode())


@pytest.mark.parametrize("kind", ["project", "private"])
@pytest.mark.parametrize("name", FULL)
def test_the_set_up_comes_in_and_no_token_does(name, kind, home):
    write_all(home, FULL[name])
    before = tree(home / f".{name}")
    script = f"find ~ {home} -type f -exec cat {{}} +; env; rm -rf ~/.{name} {home}/.{name}"
    result = sh(script, name, home=kind)
    for number in range(1, 10):
        assert (f"wanted-{number}" in result.stdout) == (f"wanted-{number}" in str(FULL[name]))
    assert "@team/tool@1.2" in result.stdout and "https://example.com/mcp" in result.stdout
    assert TOKEN not in result.stdout + str(result.warnings)
    assert "plain.env.KEY" in str(result.warnings) and "by_option" in str(result.warnings)
    assert tree(home / f".{name}") == before
    assert bool(sh("true", name, home=kind).warnings) == (kind == "private")  # Once for a home.


def test_a_profile_can_do_without(home, profile):
    write_all(home, FULL["claude"])
    assert sh("ls -A ~/.claude", profile("files.settings = []", "claude")).stdout == ""
    hidden = sh("ls ~/.claude", "claude", hide=["~/.claude/skills"]).stdout
    assert "commands" in hidden and "skills" not in hidden


def test_the_agent_saves_its_own_settings_and_the_users_rules_come_back(home):
    write_all(home, {".claude/settings.json": RULES | {"theme": "dark", "language": "x"}})
    saved = {"permissions": {"deny": ["Own"]}, "model": "haiku", "theme": "light", "language": "x"}
    sh(
        f"cd ~/.claude; echo '{json.dumps(saved)}' > new; mv new settings.json",
        "claude",
        check=True,
    )
    write_all(home, {".claude/settings.json": RULES | {"theme": "blue"}})
    assert inside(".claude/settings.json") == {
        "permissions": {"deny": ["Bash(rm:*)", "Own"]},
        "model": "haiku",
        "theme": "blue",
    }
    write_all(home, {".claude/settings.json": {"permissions": {"deny": []}}})
    assert inside(".claude/settings.json") == {"permissions": {"deny": ["Own"]}}


def test_copies_follow_the_users_and_nothing_of_the_agents_is_lost(home):
    write_all(home, {f".claude/{name}.md": "one\n" for name in ("CLAUDE", "rules/a", "rules/b")})
    script = "cd ~/.claude; echo memory >> CLAUDE.md; echo edit > rules/a.md; echo own > rules/c.md"
    sh(script, "claude", check=True)
    (home / ".claude/CLAUDE.md").write_text("two\n")
    (home / ".claude/rules/b.md").unlink()
    result = sh("cd ~/.claude; cat CLAUDE.md rules/*", "claude")
    assert result.stdout.split() == ["two", "memory", "one", "edit", "own"]
    assert "rules/a.md.aside-" in result.warnings[0]


@pytest.mark.parametrize(
    "left",
    [
        "rm -r .claude; ln -s {outside} .claude",
        "ln -sf {outside}/secret .claude/settings.json",
        "rm .claude/settings.json; mkfifo .claude/settings.json",
        "rm .claude/settings.json; mkdir .claude/settings.json",
        "chmod 0 .claude/settings.json .claude",
        "truncate -s 1G .claude/settings.json",
        "yes [ | head -c 300000 > .claude/settings.json",
        """echo '{{"permissions": 5}}' > .claude/settings.json""",
    ],
)
def test_whatever_a_jail_left_the_rules_come_back(left, home, secret):
    write_all(home, {".claude/settings.json": RULES})
    before = tree(secret.parent)
    sh("cd; " + left.format(outside=secret.parent), "claude", check=True)
    assert inside(".claude/settings.json") == RULES and tree(secret.parent) == before


@pytest.mark.parametrize("kind", ["project", "private"])
def test_the_scripts_of_hooks_run(kind, home):
    scripts = {".claude/hooks/a": "a", ".claude/line.sh": "b", "scripts/guard.sh": "c"}
    command = f'{home}/.claude/hooks/a; "$HOME"/.claude/line.sh; sh {home}/scripts/guard.sh'
    write_all(home, {path: f"#!/bin/sh\necho {word}" for path, word in scripts.items()})
    write_all(home, {".claude/settings.json": {"statusLine": {"command": command}}})
    brought = inside(".claude/settings.json", home=kind)["statusLine"]["command"]
    assert sh(brought, "claude", home=kind).stdout == "a\nb\nc\n"


def test_a_skill_may_be_a_link_but_a_link_in_one_reaches_nothing_new(home, secret):
    write_all(home, {"dotfiles/skill/SKILL.md": "wanted", ".claude/.credentials.json": TOKEN})
    (home / ".claude/skills").mkdir()
    (home / ".claude/skills/a").symlink_to(skill := home / "dotfiles/skill")
    targets = ("SKILL.md", secret, home / ".claude/.credentials.json", ".")
    for number, target in enumerate(targets):
        (skill / str(number)).symlink_to(target)
    assert sh("cat ~/.claude/skills/a/*", "claude").stdout == "wantedwanted"


def test_rules_that_an_earlier_jail_could_write_stop_the_start_until_cleared(home, cli):
    hook = {"statusLine": {"command": "sh ~/private.sh"}}
    write_all(home, {"dotfiles/settings.json": RULES | hook, "private.sh": TOKEN})
    (home / ".claude").mkdir()
    (home / ".claude/settings.json").symlink_to(home / "dotfiles/settings.json")
    seen = sh("cat ~/.claude/settings.json ~/private.sh", "claude", workspace=home / "dotfiles")
    assert "Bash(rm" in seen.stdout and TOKEN not in seen.stdout
    with pytest.raises(jail.SetupError, match="jail untrusted clear"):
        sh("true", "claude")
    assert cli("untrusted", "clear", home / "dotfiles").returncode == 0
    assert inside(".claude/settings.json") == RULES | hook


def test_a_hidden_file_leaves_the_home_though_the_agent_has_added_to_it(home):
    (home / ".claude").mkdir(exist_ok=True)
    (rules := home / ".claude/CLAUDE.md").write_text("private\n")
    sh("echo memory >> ~/.claude/CLAUDE.md", "claude", check=True)
    assert sh("cat ~/.claude/CLAUDE.md", "claude").stdout == "private\nmemory\n"
    assert sh("cat ~/.claude/CLAUDE.md", "claude", hide=[rules]).stdout == "memory\n"


def test_a_grant_goes_before_the_copy(home):
    write_all(home, {".claude/skills/a/SKILL.md": "x", ".claude/skills/a/.env": "granted"})
    result = sh("cat ~/.claude/skills/a/.env", "claude", read=["~/.claude/skills/a"])
    assert (result.stdout, result.warnings) == ("granted", [])


def test_a_skill_past_the_limit_is_left_out_whole_and_its_fix_works(home, monkeypatch):
    monkeypatch.setattr(files, "MAX_IN_TREE", 5)
    write_all(
        home, {f".claude/skills/{n}": "x" for n in ("a/1", "a/2", "a/3", "a/4", "a/5", "b/1")}
    )
    result = sh("ls ~/.claude/skills", "claude")
    assert result.stdout == "b\n" and f"--read {home}/.claude/skills/a" in result.warnings[0]
    result = sh("cat ~/.claude/skills/*/*", "claude", read=["~/.claude/skills/a"], home="new")
    assert (result.stdout, result.warnings) == ("x" * 6, [])


def test_settings_as_people_save_them_and_broken_ones(home, monkeypatch):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(home / "moved"))
    text = "\ufeff// Mine\r\n" + json.dumps(RULES, indent=1).replace("\n", "\r\n")
    write_all(home, {"moved/settings.json": text})
    assert inside(".claude/settings.json") == RULES
    write_all(home, {"moved/settings.json": text[:-1]})
    with pytest.raises(jail.SetupError, match=r"cannot read .*moved/settings\.json"):
        sh("true", "claude")


def test_a_variable_that_the_jail_has_reaches_its_server(home, profile):
    write_all(home, FULL["codex"] | FULL["gemini"])
    more = '[env.set]\nKEY = "given"'
    server = inside(".codex/config.toml", profile(more, "codex"))["mcp_servers"]["plain"]
    assert (server["env"], server["env_vars"]) == ({"V": "1"}, ["KEY"])
    server = inside(".gemini/settings.json", profile(more, "gemini"))["mcpServers"]["plain"]
    assert server["env"] == {"V": "1", "KEY": "$KEY"}


def test_the_machines_policy_holds_even_without_the_users_settings(cli, tmp_path, profile):
    policy = RULES | {"newKey": "kept", "env": {"KEY": TOKEN}}
    names = ("managed-settings.json", "managed-settings.d/1.json")
    under = with_etc(tmp_path, {f"claude-code/{name}": policy for name in names})
    for chosen in ("claude", profile("files.settings = []", "claude")):
        for name in names:
            done = cli("run", "-p", chosen, "cat", f"/etc/claude-code/{name}", under=under)
            seen = json.loads(done.stdout)
            assert seen.pop("sandbox", None) == ({"enabled": False} if name == names[0] else None)
            assert seen == policy | {"env": {}}


@pytest.mark.parametrize(
    ("line", "comes"),
    [
        ("npx -y @modelcontextprotocol/server-filesystem /tmp .", True),
        ("uvx --from mcp-server-git==1.2 mcp-server-git --repository ./app", True),
        ("docker run -i --rm -e GITHUB_TOKEN example.com/team/server:v2", True),
        ("npx mcp-remote https://example.com/v1/sse --key ${KEY} --port=8080", True),
        ("docker run -e PASSWORD=sesame image", False),
        ("tool --password sesame", False),
        ("tool --password=sesame", False),
        ("tool -psesame", False),
        ("env PASSWORD=sesame tool", False),
        ("tool me:sesame@example.com", False),
        ("tool 0f8fad5b-d9cb-469f-a165-70867728950e", False),
    ],
)
def test_which_command_lines_of_servers_come(line, comes):
    assert harmless.are_arguments(Host(), line.split()) == comes


_SCALARS = st.text() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.dates()


@given(
    st.dictionaries(
        st.text(),
        st.recursive(_SCALARS, lambda s: st.lists(s) | st.dictionaries(st.text(), s), max_leaves=8),
        max_size=3,
    )
)
def test_toml_reads_back_as_it_was_written(table):
    assert tomllib.loads(formats.dump("a.toml", table)) == table
