"""An agent's loop with jailed tools. A script stands in for the model, so no key is needed."""

import tempfile
from pathlib import Path

import jail
from jail.agents import Toolbox

CALLS = [
    ("write_file", {"path": "hello.sh", "content": "echo hello from the jail\n"}),
    ("run_command", {"command": ["sh", "hello.sh"]}),
    ("read_file", {"path": "secret.txt"}),
    ("run_command", {"command": ["rm", "hello.sh"]}),
]


def approve(name, arguments):
    """A real one might ask a person."""
    return arguments.get("command", [])[:1] != ["rm"]


with tempfile.TemporaryDirectory() as workspace:
    Path(workspace, "secret.txt").write_text("a secret")
    with jail.Jail("dev", workspace, hide=["secret.txt"]) as opened:
        tools = Toolbox(opened, approve=approve)
        print("Offered:", [schema["name"] for schema in tools.schemas("anthropic")])
        for name, arguments in CALLS:
            print(f"\n> {name} {arguments}\n{tools.call(name, arguments)}")
