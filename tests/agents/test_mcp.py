"""`jail mcp`, with the official SDK's client."""

import asyncio
import base64
import importlib.util
import json
import os
import shlex
import signal
import subprocess
import sys

import pytest
from support import JAIL, eventually, marker, need, sleeping

import jail

OURS = ["--read", sys.prefix, "--read", sys.base_prefix]


@pytest.fixture(autouse=True)
def _sdk():
    need(importlib.util.find_spec("mcp"), "the mcp extra")


def talk(options, conversation, under=(), **more):
    from mcp import Client, StdioServerParameters

    async def main():
        program, *arguments = map(os.fspath, [*under, *JAIL, "mcp", *options])
        server = StdioServerParameters(command=program, args=arguments, env=dict(os.environ))
        async with Client(server, **more) as client:
            return await conversation(client)

    return asyncio.run(main())


def test_a_client_edits_a_file_runs_the_tests_and_is_refused_a_secret(ws, secret, cli):
    (ws / "adding.py").write_text("def add(a, b):\n    return a - b\n")
    (ws / "test_adding.py").write_text(
        "from adding import add\ndef test(): assert add(1, 2) == 3\n"
    )
    tests = {"command": [sys.executable, "-B", "-m", "pytest", "-q"]}

    async def conversation(client):
        async def call(name, arguments, fails):
            result = await client.call_tool(name, arguments)
            assert result.is_error == fails and "canary-secret" not in result.content[0].text
            return result.content[0].text

        assert "1 failed" in await call("run_command", tests, True)
        source = await call("read_file", {"path": "adding.py"}, False)
        await call("write_file", {"path": "adding.py", "content": source.replace("-", "+")}, False)
        assert "1 passed" in await call("run_command", tests, False)
        assert "policy" in await call("read_file", {"path": str(secret)}, True)
        await call("run_command", {"command": ["cat", str(secret)]}, True)

    talk(["-p", "dev", *OURS, "--agent-id", "fixer"], conversation)
    log = cli("audit", "show", "--json", "--agent-id", "fixer").stdout
    records = [json.loads(line) for line in log.splitlines()][-8:]
    assert [(r["action"], r["outcome"], r["target"], r.get("exit_code")) for r in records] == [
        ("command", "started", line := shlex.join(tests["command"]), None),
        ("result", "exited", line, 1),
        ("file.write", "started", "adding.py", None),
        ("command", "started", line, None),
        ("result", "exited", line, 0),
        ("file.read", "refused", str(secret), None),
        ("command", "started", f"cat {secret}", None),
        ("result", "exited", f"cat {secret}", 1),
    ]
    assert "canary-secret" not in log and cli("audit", "check").returncode == 0
    granted = talk(["--read", secret], lambda c: c.call_tool("read_file", {"path": str(secret)}))
    assert granted.content[0].text == "canary-secret"


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_it_lists_what_the_profile_permits(mode):
    listed = talk([], lambda client: client.list_tools(), mode=mode).tools
    hints = {tool.name: tool.annotations.read_only_hint for tool in listed}
    assert hints == {"run_command": False, "read_file": True, "list_dir": True}


def test_a_figure_is_image_content():
    need(importlib.util.find_spec("ipykernel"), "the python extra")
    code = {"code": "import matplotlib.pyplot as plt; plt.plot([1]); print('drawn')"}
    text, image = talk(["-p", "dev", *OURS], lambda c: c.call_tool("run_python", code)).content
    assert "drawn" in text.text and image.mime_type == "image/png"
    assert base64.b64decode(image.data).startswith(b"\x89PNG")


def test_calls_overlap_and_a_cancelled_one_ends():
    async def conversation(client):
        task = asyncio.create_task(client.call_tool("run_command", {"command": ["sleep", mark]}))
        assert await asyncio.to_thread(eventually, lambda: sleeping(mark))
        assert (await client.call_tool("list_dir")).content[0].text == "README.md"
        task.cancel()
        assert await asyncio.to_thread(eventually, lambda: not sleeping(mark))

    mark = marker()
    talk(["-p", "dev"], conversation)


def test_asking_uses_the_terminal_or_refuses(serve):
    server, (master, slave) = serve(), os.openpty()
    fetch = {"command": ["curl", "-sf", f"{server.url}/hello"]}
    on_terminal = "import os, sys; os.open(sys.argv[1], os.O_RDWR); "
    on_terminal += "os.execv(sys.argv[2], sys.argv[2:])"  # A session's leader gains it by opening.

    async def approving(client):
        task = asyncio.create_task(client.call_tool("run_command", fetch))
        assert b"allow a connection" in await asyncio.to_thread(os.read, master, 1000)
        os.write(master, b"y\n")
        return await task

    with open(master), open(slave):
        refused = talk(["-p", "dev", "--ask"], lambda c: c.call_tool("run_command", fetch))
        assert f"Refused: {server.host}" in refused.content[0].text and not server.seen
        under = [sys.executable, "-c", on_terminal, os.ttyname(slave)]
        assert "hello" in talk(["-p", "dev", "--ask"], approving, under).content[0].text


@pytest.mark.parametrize("signalled", [False, True])
def test_leaving_ends_the_jail_and_keeps_the_stage(ws, signalled):
    mark = marker()
    client = {"name": "test", "version": "1"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
    call = {"name": "run_command", "arguments": {"command": ["sh", "-c", f": >new; sleep {mark}"]}}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*JAIL, "mcp", "-p", "dev", "--stage"], text=True, **pipes) as server:

        def send(**message):
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)

        send(id=1, method="initialize", params=hello)
        assert json.loads(server.stdout.readline())["result"]["serverInfo"]["name"] == "jail"
        send(method="notifications/initialized")
        send(id=2, method="tools/call", params=call)
        assert eventually(lambda: sleeping(mark))
        server.send_signal(signal.SIGTERM) if signalled else server.stdin.close()
        assert server.wait(30) == 143 * signalled and not sleeping(mark)
        said = server.stderr.read()
    (stage,) = jail.stages()
    assert f"staged as {stage.id}" in said and not (ws / "new").exists()
    assert all(line.startswith("jail: ") for line in said.splitlines())


def test_without_the_extra_there_is_one_message():
    code = "import sys; sys.modules['mcp'] = None; from jail.__main__ import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "mcp"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (125, "")
    assert done.stderr == "jail: `jail mcp` needs the MCP SDK: pip install 'agent-jail[mcp]'\n"


def test_the_extras_are_not_imported_until_they_are_used():
    code = "import sys, jail.agents, jail.cli.mcp; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "jail.agents" in loaded and not {"mcp", "zmq", "ipykernel", "pydantic"} & set(loaded)
