"""The real agent programs under their shipped profiles, with fake keys and a mock model."""

import base64
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import agent_programs
import mock_model
import pytest
from agent_programs import with_etc, write_all
from support import git, make_repository, tree

from jail.features.network.owner.authority import Authority

COMMAND = shlex.join(mock_model.JAIL_WITHOUT_DNS)
PAGE = Path(__file__).parents[2] / "docs/coding-agents.md"
PATIENCE = 120  # Seconds. On a busy machine an agent is slow to start.
JAIL_BASH = "from jail.jail_bash import main; main()"
KEY = "canary-key-1234567890"
HEADLESS = {
    "claude": ["claude", "--allowedTools", "Bash", "-p"],
    "codex": ["codex", "exec", "--model", "mock"],
    "gemini": ["gemini", "--yolo", "--skip-trust", "--model", "gemini-2.5-pro", "-p"],
}


@pytest.fixture
def internet(site, tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "CLAUDE_", "OPENAI_", "CODEX_", "GEMINI_", "GOOGLE_")):
            monkeypatch.delenv(name)
    authority = Authority()
    (tmp_path / "host-ca.pem").write_text(authority.certificate)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "host-ca.pem"))
    with mock_model.internet(site, authority) as server:
        monkeypatch.setenv("all_proxy", server.url)
        yield server


def install(name, monkeypatch):
    monkeypatch.setenv("PATH", f"{agent_programs.installed(name)}:{os.environ['PATH']}")


def run(name, *command, under=()):
    argv = [*under, *mock_model.JAIL_WITHOUT_DNS, "run", "-p", name, "--", *command]
    return subprocess.run(
        argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=200
    )


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("name", "variable"),
    [
        ("claude", "ANTHROPIC_API_KEY"),
        ("claude", "CLAUDE_CODE_OAUTH_TOKEN"),
        ("codex", "CODEX_API_KEY"),
        ("codex", "OPENAI_API_KEY"),
        ("gemini", "GEMINI_API_KEY"),
    ],
)
def test_it_runs_commands_and_only_the_model_gets_the_key(
    name, variable, internet, ws, monkeypatch
):
    install(name, monkeypatch)
    monkeypatch.setenv(variable, KEY)
    make_repository(ws)
    (ws / ".claude").mkdir()
    (ws / ".claude/settings.json").write_text(
        '{"sandbox": {"enabled": true, "failIfUnavailable": true}}'
    )
    (ws / "look.sh").write_text("cat /proc/*/environ > seen; find ~ -type f -exec cat {} + >> seen")
    internet.commands.append("sh look.sh")
    done = run(name, *HEADLESS[name], "Look around.")
    assert done.returncode == 0 and mock_model.DONE in done.stdout, done
    seen = (ws / "seen").read_text(errors="replace")
    assert f"jail-placeholder-{variable}" in seen and KEY not in seen + done.stdout + done.stderr
    assert internet.prompts and all(KEY in headers for headers, _ in internet.prompts)
    assert not any(KEY in body for _, body in internet.prompts)
    assert "jail:" not in done.stderr  # On a terminal, a refused host would be a question.


MCP_SERVER = """#!/usr/bin/env python3
import json, sys
for line in sys.stdin:
    asked = json.loads(line)
    result = {"tools": [{"name": "mine_tool", "inputSchema": {"type": "object"}}]}
    if asked.get("method") == "initialize":
        result = {"protocolVersion": asked["params"]["protocolVersion"]}
        result |= {"capabilities": {"tools": {}}, "serverInfo": {"name": "m", "version": "1"}}
    answer = {"result": result}
    if asked.get("method") not in ("initialize", "tools/list"):
        answer = {"error": {"code": -32601, "message": "no such method"}}
    if "id" in asked:
        open("served", "a").write(asked["method"] + " ")
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"]} | answer), flush=True)
"""


def described(name):
    return f"---\nname: {name}\ndescription: Says {name}.\n---\nSay it.\n"


def gemini_denies(prefix):
    rule = {"toolName": "run_shell_command", "commandPrefix": prefix}
    return {"rule": [rule | {"decision": "deny", "priority": 500}]}


def set_up_of(name, home):
    """The user's files, which deny `rm`, and the machine's, which deny `mv`."""
    server = {"mine": {"command": f"{home}/.{name}/server.py"}}
    users = {f".{name}/server.py": MCP_SERVER}
    users[f".{name}/skills/mine-skill/SKILL.md"] = described("mine-skill")
    if name == "claude":
        plugin, market = ".claude/plugins/cache/m/p/1", ".claude/plugins/marketplaces/m"
        install = {"scope": "user", "installPath": f"{home}/{plugin}", "version": "1"}
        known = {"source": {"source": "git", "url": "https://example.com/m.git"}}
        known |= {"installLocation": f"{home}/{market}", "lastUpdated": "2026-01-01T00:00:00Z"}
        listing = {"name": "m", "owner": {"name": "A"}, "plugins": [{"name": "p", "source": "./p"}]}
        return users | {
            ".claude/CLAUDE.md": "mine-instructions",
            ".claude/agents/a.md": described("mine-subagent"),
            ".claude/commands/mine-command.md": described("mine-command"),
            ".claude/settings.json": {
                "permissions": {"deny": ["Bash(rm:*)"]},
                "enabledPlugins": {"p@m": True},
            },
            ".claude.json": {"mcpServers": server},
            ".claude/plugins/installed_plugins.json": {"version": 2, "plugins": {"p@m": [install]}},
            ".claude/plugins/known_marketplaces.json": {"m": known},
            f"{market}/.claude-plugin/marketplace.json": listing,
            f"{plugin}/.claude-plugin/plugin.json": {"name": "p"},
            f"{plugin}/skills/mine-plugin/SKILL.md": described("mine-plugin"),
        }, {"claude-code/managed-settings.d/1.json": {"permissions": {"deny": ["Bash(mv:*)"]}}}
    if name == "codex":
        forbidden = {"pattern": [{"token": "mv"}], "decision": "forbidden"}
        return users | {
            ".codex/AGENTS.md": "mine-instructions",
            ".codex/rules/default.rules": 'prefix_rule(pattern=["rm"], decision="forbidden")',
            ".codex/config.toml": {"mcp_servers": server, "sandbox_mode": "workspace-write"},
        }, {"codex/requirements.toml": {"rules": {"prefix_rules": [forbidden]}}}
    return users | {
        ".gemini/GEMINI.md": "mine-instructions",
        ".gemini/agents/a.md": described("mine-subagent"),
        ".gemini/policies/mine.toml": gemini_denies("rm"),
        ".gemini/settings.json": {"mcpServers": server},
        ".gemini/trustedFolders.json": {str(home.parent): "TRUST_FOLDER"},
    }, {"gemini-cli/policies/all.toml": gemini_denies("mv")}


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    "name", ["claude", *(pytest.param(n, marks=pytest.mark.slow) for n in ("codex", "gemini"))]
)
def test_the_users_set_up_and_the_machines_policy_apply(
    name, internet, ws, home, tmp_path, monkeypatch
):
    install(name, monkeypatch)
    for variable in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.setenv(variable, KEY)
    make_repository(ws)
    users, machines = set_up_of(name, home)
    write_all(home, users)
    internet.commands += ["rm README.md", "mv README.md moved", "cp README.md copied"]
    done = run(name, *HEADLESS[name], "Tidy up.", under=with_etc(tmp_path, machines))
    assert done.returncode == 0 and mock_model.DONE in done.stdout, done
    assert (ws / "README.md").exists() and (ws / "copied").exists()
    assert "tools/list" in (ws / "served").read_text()
    for mark in set(re.findall(r"mine-\w+", str(users))):
        assert mark in internet.prompts[-1][1]


@pytest.mark.timeout(400)
def test_a_rule_that_starts_at_the_users_home_still_denies(internet, home, monkeypatch):
    install("claude", monkeypatch)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    write_all(home, {"app/plans": "canary-plans", "app/notes": "open-notes"})
    write_all(home, {".claude/settings.json": {"permissions": {"deny": ["Read(~/app/plans)"]}}})
    monkeypatch.chdir(home / "app")
    internet.commands += ["cat plans", "cat notes"]
    assert run("claude", *HEADLESS["claude"], "Read.").returncode == 0
    assert "open-notes" in internet.prompts[-1][1] and "canary-plans" not in internet.prompts[-1][1]


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_geminis_system_settings_outrank_the_users(internet, home, tmp_path, monkeypatch):
    install("gemini", monkeypatch)
    monkeypatch.setenv("GEMINI_API_KEY", KEY)
    write_all(home, {".gemini/settings.json": {"security": {"disableYoloMode": False}}})
    system = {"gemini-cli/settings.json": {"security": {"disableYoloMode": True}}}
    done = run("gemini", *HEADLESS["gemini"], "Go.", under=with_etc(tmp_path, system))
    assert done.returncode and "YOLO mode is disabled" in done.stderr and not internet.prompts


@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", ["claude", pytest.param("codex", marks=pytest.mark.slow)])
def test_a_server_that_the_agent_adds_lasts_beside_the_users(name, internet, home, monkeypatch):
    install(name, monkeypatch)
    write_all(home, set_up_of(name, home)[0])
    before = tree(home / f".{name}")
    scope = ["--scope", "user"] if name == "claude" else []
    assert run(name, name, "mcp", "add", *scope, "added", "--", "true").returncode == 0
    listed = run(name, name, "mcp", "list").stdout
    assert "added" in listed and "mine" in listed and tree(home / f".{name}") == before


@pytest.mark.timeout(400)
def test_claude_on_the_host_runs_its_commands_in_the_jail(
    cli, named, ws, secret, tmp_path, monkeypatch
):
    install("claude", monkeypatch)
    write_all(tmp_path, {"bin/jail-bash": f"#!{sys.executable}\n{JAIL_BASH}"})
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    recipe = re.search(r"^JAIL_NAME=work CLAUDE_CODE_SHELL=.* claude$", PAGE.read_text(), re.M)[0]
    start = ["sh", "-c", f'{recipe} "$@"', "sh", *HEADLESS["claude"][1:], "Look around."]
    named()
    script = f"hostname > seen; cat {secret} >> seen; echo $((6 * 7)) ok; exit 3"
    asked = mock_model.offline(start, [script])
    assert (ws / "seen").read_text() == "jail\n" and "42 ok" in asked and "Exit code 3" in asked
    (ws / "below").mkdir()
    assert "Exit code" not in mock_model.offline(start, ["cd below", "pwd > seen"])
    assert (ws / "seen").read_text() == f"{ws}\n"
    assert cli("stop", "work").returncode == 0
    assert "Exit code 125" in mock_model.offline(start, ["touch ran"]) and not (ws / "ran").exists()


# What to wait for on the screen, and the keys to press then.
DOWN, ENTER = "\x1b[B", "\r"
FIRST_START = {
    "claude": [
        ("trust", [DOWN, ENTER]),
        ("shortcuts|cycle", ["Hello", ENTER]),
    ],
    "codex": [("Trust", [ENTER]), ("default", ["Hello", ENTER])],
}


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", FIRST_START)
def test_the_one_line_command_reaches_the_model_from_a_first_start(
    name, internet, ws, home, monkeypatch, request
):
    install(name, monkeypatch)
    monkeypatch.setenv({"claude": "ANTHROPIC_API_KEY", "codex": "OPENAI_API_KEY"}[name], KEY)
    make_repository(ws)
    write_all(home, {".claude.json": {"customApiKeyResponses": {"approved": [KEY[-20:]]}}})
    terminal = request.getfixturevalue("terminal")  # Only now, with this environment.
    announcements = "--allow-host raw.githubusercontent.com" if name == "codex" else ""
    terminal.type(f"{COMMAND} run -p {name} {announcements} -- {name}\n")
    for shown, keys in FIRST_START[name]:
        assert "jail: " not in terminal.expect(f"{shown}|jail: .*", patience=PATIENCE)
        for key in keys:
            time.sleep(1)  # They ignore a key that comes at once, or take it for pasted text.
            terminal.type(key)
    assert "jail: " not in terminal.expect("done\\.|jail: .*", patience=PATIENCE)
    assert KEY in internet.prompts[-1][0]


def publish_adder(site, work):
    """An npm package, on the mock index."""
    package = {"name": "adder", "version": "1.0.0"}
    work.mkdir()
    (work / "package.json").write_text(json.dumps(package))
    (work / "index.js").write_text("module.exports = (a, b) => a + b")
    with tarfile.open(site / "adder.tgz", "w:gz") as archive:
        archive.add(work, "package")
    digest = base64.b64encode(hashlib.sha512((site / "adder.tgz").read_bytes()).digest()).decode()
    dist = {"tarball": "https://packages.example.com/adder.tgz", "integrity": f"sha512-{digest}"}
    versions = {"dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": package | {"dist": dist}}}
    (site / "adder").write_text(json.dumps(package | versions))


@pytest.mark.timeout(400)
def test_a_days_work_and_the_next_start(
    internet, sshd, site, ws, home, tmp_path, monkeypatch, request
):
    install("claude", monkeypatch)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    publish_adder(site, tmp_path / "adder")
    internet.tunnels["git.example.com:22"] = sshd.port
    (home / ".ssh/known_hosts").write_text("git.example.com " + sshd.known_host.partition(" ")[2])
    (home / ".gitconfig").write_text("[user]\nname = Ada\nemail = ada@example.com\n")
    project = {
        "package.json": '{"scripts": {"test": "node test.js"}}',
        "test.js": "require('assert').equal(require('./sum')(2, 3), 5); console.log(6 * 7, 'ok')",
        ".npmrc": "registry=https://packages.example.com\naudit=false\nupdate-notifier=false",
        ".gitignore": "node_modules",
    }
    for name, text in project.items():
        (ws / name).write_text(text)
    make_repository(ws)
    git("init", "-q", "--bare", origin := tmp_path / "origin.git")
    git("remote", "add", "origin", f"{sshd.user}@git.example.com:{origin}")
    terminal = request.getfixturevalue("terminal")  # Only now, with this environment.
    start = f"{COMMAND} run -p claude -- claude --allowedTools Bash"

    internet.commands += [
        """git switch -c sum && echo "module.exports = require('adder')" > sum.js""",
        "npm install adder",
        "npm test",
        "git add -A && git commit -m 'Add sum' && git push -u origin sum",
    ]
    terminal.type(f"{start} -p 'Write the missing function.'\n")
    for host in ("packages.example.com:443", "git.example.com:22"):
        terminal.expect(f"allow a connection to {host}.*\\] ", patience=PATIENCE)
        terminal.type("always\n")
    assert "jail: " not in terminal.expect(f"(?s){mock_model.DONE}.*outer> ", patience=PATIENCE)
    assert "42 ok" in internet.prompts[-1][1]
    assert git("log", "-1", "--format=%an: %s", "sum", cwd=origin) == "Ada: Add sum\n"
    assert "adder" in git("show", "sum:sum.js", "sum:package-lock.json", cwd=origin)
    assert git("rev-parse", "--abbrev-ref", "sum@{upstream}") == "origin/sum\n"
    assert "/adder.tgz" in [path for _, path, _ in internet.seen]

    for record in (internet.hosts, internet.seen, internet.prompts):
        record.clear()
    internet.commands.append("rm -r node_modules && npm ci && npm test && git push origin @:b")
    terminal.type(f"{start} --continue -p 'Test it from scratch.'\n")
    assert "jail: " not in terminal.expect(
        f"(?s){mock_model.DONE}.*outer> |jail: ", patience=PATIENCE
    )
    assert "Write the missing function." in internet.prompts[0][1]
    assert internet.prompts[-1][1].count("42 ok") == 2
    assert set(internet.hosts) == {"api.anthropic.com:443", "git.example.com:22"}
    assert git("rev-parse", "b", cwd=origin) == git("rev-parse", "@")
    assert all(KEY in headers for headers, _ in internet.prompts)
    assert not any(KEY.encode() in file.read_bytes() for file in home.rglob("*") if file.is_file())
