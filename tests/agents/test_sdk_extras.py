"""The adapters' examples, and life without their extras."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import need

EXAMPLES = Path(__file__).parents[2] / "examples"
OFFLINE = {"LANGSMITH_TRACING_V2": "false", "OPENAI_AGENTS_DISABLE_TRACING": "1"}


def python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | OFFLINE)


@pytest.mark.parametrize(
    ("package", "example", "refusal"),
    [
        ("deepagents", "deep_agent.py", "refused by the jail's policy"),
        ("agents", "openai_agent.py", "Read-only file system"),
    ],
)
def test_the_example_runs(package, example, refusal):
    need(importlib.util.find_spec(package), package)
    done = python(EXAMPLES / example)
    assert done.returncode == 0, done.stderr
    assert "42\n" in done.stdout and refusal in done.stdout


@pytest.mark.parametrize(
    ("package", "module", "extra"),
    [
        ("deepagents", "deepagents", "deepagents"),
        ("agents", "openai_agents", "openai-agents"),
        ("harbor", "harbor", "harbor"),
        ("inspect_ai", "inspect_ai", "inspect"),
        ("pydantic_ai", "pydantic_ai", "pydantic-ai"),
    ],
)
def test_a_missing_extra_is_named(package, module, extra):
    absent = f"import sys; sys.modules[{package!r}] = None; "
    assert python("-c", absent + "import jail.agents, jail.cli.main").returncode == 0
    error = python("-c", absent + f"import jail.agents.{module}").stderr
    assert error.count("Traceback") == 1 and error.endswith(f"install agent-jail[{extra}]\n")
