"""Confining an MCP server that knows nothing of jail, with `jail run`. Needs agent-jail[mcp]."""

import asyncio
import sys
import tempfile
from pathlib import Path

from mcp import Client, StdioServerParameters

# Stands in for someone else's server. It reads whatever it is asked to.
SERVER = """
from mcp.server.mcpserver import MCPServer

server = MCPServer("files", log_level="WARNING")

@server.tool()
def read(path: str) -> str:
    try:
        return open(path).read()
    except OSError as error:
        return error.strerror

server.run()
"""


async def main(top):
    (workspace := top / "workspace").mkdir()
    (workspace / "notes.txt").write_text("some notes")
    (top / "secret.txt").write_text("a secret")
    server = [sys.executable, "-c", SERVER]
    grants = ["-p", "dev", "-w", str(workspace), "--read", sys.prefix, "--read", sys.base_prefix]
    jailed = [sys.executable, "-m", "jail", "run", *grants, "--timeout", "none", "--", *server]
    for label, (program, *arguments) in (("bare", server), ("jailed", jailed)):
        async with Client(StdioServerParameters(command=program, args=arguments)) as client:
            for path in (workspace / "notes.txt", top / "secret.txt"):
                result = await client.call_tool("read", {"path": str(path)})
                print(f"{label} {path.name}: {result.content[0].text}")


with tempfile.TemporaryDirectory() as directory:
    asyncio.run(main(Path(directory)))
