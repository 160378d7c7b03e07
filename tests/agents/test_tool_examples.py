"""The examples that docs/agents.md points to."""

import importlib.util
import subprocess
import sys
from pathlib import Path

from support import need

EXAMPLES = Path(__file__).parents[2] / "examples"


def output(name, *modules):
    for module in modules:
        need(importlib.util.find_spec(module), module)
    return subprocess.check_output([sys.executable, EXAMPLES / name], text=True, timeout=100)


def test_toolbox():
    said = output("toolbox.py")
    assert "stdout:\nhello from the jail" in said and "did not approve" in said
    assert "Refused: cannot read secret.txt" in said


def test_interpreter(ws):
    said = output("interpreter.py", "ipykernel", "matplotlib")
    assert "Timed out" in said and "Sum: 285" in said
    assert (ws / "squares.png").read_bytes().startswith(b"\x89PNG")


def test_mcp_client():
    said = output("mcp_client.py", "mcp")
    assert "stdout:\nwritten over MCP" in said and "Refused: cannot read secret.txt" in said


def test_jail_run_confines_a_server_that_knows_nothing_of_it():
    assert output("mcp_wrapped.py", "mcp").splitlines() == [
        "bare notes.txt: some notes",
        "bare secret.txt: a secret",
        "jailed notes.txt: some notes",
        "jailed secret.txt: No such file or directory",
    ]
