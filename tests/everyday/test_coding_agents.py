"""The real agent programs under their shipped profiles, with fake keys and a mock model."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import agent_programs
import mock_model
import pytest
from support import make_repository

from jail.network.authority import Authority

COMMAND = shlex.join(mock_model.JAIL_WITHOUT_DNS)
PAGE = Path(__file__).parents[2] / "docs/coding-agents.md"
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
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    authority = Authority()
    (tmp_path / "host-ca.pem").write_text(authority.certificate)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "host-ca.pem"))
    with mock_model.internet(site, authority) as server:
        monkeypatch.setenv("all_proxy", server.url)
        yield server


def install(name, monkeypatch):
    monkeypatch.setenv("PATH", f"{agent_programs.installed(name)}:{os.environ['PATH']}")


def run(name, *command):
    argv = [*mock_model.JAIL_WITHOUT_DNS, "run", "-p", name, "--", *command]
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
    if variable == "OPENAI_API_KEY":
        login = run(name, "sh", "-c", "printenv OPENAI_API_KEY | codex login --with-api-key")
        assert login.returncode == 0, login.stderr
    if name == "gemini":  # The lines to paste.
        paste = re.search(r"jail run -p gemini -- (sh -c .*?\nEND\n)", PAGE.read_text(), re.S)[1]
        subprocess.run(["sh", "-c", f"{COMMAND} run -p gemini -- {paste}"], check=True)
    internet.commands.append("sh look.sh")
    done = run(name, *HEADLESS[name], "Look around.")
    assert done.returncode == 0 and mock_model.DONE in done.stdout, done
    seen = (ws / "seen").read_text(errors="replace")
    assert f"jail-placeholder-{variable}" in seen and KEY not in seen + done.stdout + done.stderr
    assert internet.prompts and all(KEY in headers for headers, _ in internet.prompts)
    assert not any(KEY in body for _, body in internet.prompts)
    assert "jail:" not in done.stderr  # On a terminal, a refused host would be a question.
