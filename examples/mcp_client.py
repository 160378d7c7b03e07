"""An MCP client that works through `jail mcp`. Needs agent-jail[mcp]."""

import asyncio
import sys
import tempfile
from pathlib import Path

from mcp import Client, StdioServerParameters

CALLS = [
    ("write_file", {"path": "notes.txt", "content": "written over MCP\n"}),
    ("run_command", {"command": ["cat", "notes.txt"]}),
    ("read_file", {"path": "secret.txt"}),
]


async def main(workspace):
    arguments = ["-m", "jail", "mcp", "-p", "dev", "-w", workspace, "--hide", "secret.txt"]
    async with Client(StdioServerParameters(command=sys.executable, args=arguments)) as client:
        for name, given in CALLS:
            result = await client.call_tool(name, given)
            print(f"> {name} {given}\n{result.content[0].text}\n")


with tempfile.TemporaryDirectory() as directory:
    Path(directory, "secret.txt").write_text("a secret")
    asyncio.run(main(directory))
