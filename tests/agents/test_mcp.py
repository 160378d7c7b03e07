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
from pictures import chunk, picture
from support import JAIL, PROXIED_CURL, eventually, marker, need, sleeping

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
    fetch = {"command": [*PROXIED_CURL.split(), "-sf", f"{server.url}/hello"]}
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
    code = "import sys, jail.agents, jail.tools.mcp; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "jail.agents" in loaded and not {"mcp", "zmq", "ipykernel", "pydantic"} & set(loaded)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_progress_comes_while_it_runs_and_results_have_fields(ws, mode):
    need(importlib.util.find_spec("ipykernel"), "the python extra")
    script = r"printf 'wait\033[2Jing'; until rm go 2>/dev/null; do sleep 0.05; done; echo e >&2"
    code = """
import os, time
print('waiting', flush=True)
while not os.path.exists('go'): time.sleep(0.05)
display({'text/html': '<p>', 'application/json': {'a': 1}}, raw=True); 42
"""

    async def conversation(client):
        async def call(name, **arguments):
            notes = []

            async def on_progress(progress, total, message):
                notes.append((progress, message or ""))
                if "wait" in (message or ""):
                    (ws / "go").touch()

            result = await client.call_tool(name, arguments, progress_callback=on_progress)
            await client.session.validate_tool_result(name, result)  # Failures too.
            assert notes == sorted(notes) and not any("\x1b" in text for _, text in notes)
            return result.structured_content

        assert all(tool.output_schema for tool in (await client.list_tools()).tools)
        ran = await call("run_command", command=["sh", "-c", script], timeout=20)
        assert (ran["exit_code"], ran["stdout"], ran["stderr"]) == (0, "wait\x1b[2Jing", "e\n")
        late = await call("run_command", command=["sleep", "30"], timeout=0.05)
        assert late["status"] == "timeout" and "Timed out" in late["notes"]
        cell = await call("run_python", code=code, timeout=20)
        assert (cell["value"], cell["stdout"], cell["error"]) == ("42", "waiting\n", None)
        assert cell["results"] == [{"is_value": False, "html": "<p>", "json": {"a": 1}}]
        assert (await call("run_python", code="1 / 0"))["error"]["name"] == "ZeroDivisionError"
        flood = await call("run_python", code="print('x' * 10**5); 'y' * 10**5")
        assert flood["truncated"] and len(json.dumps(flood)) < 31_000
        assert await call("write_file", path="a", content="é") == {"path": "a", "bytes": 2}
        assert (await call("read_file", path="a"))["content"] == "é"
        assert (await call("list_dir"))["entries"] == ["README.md", "a", "go"]

    talk(["-p", "dev", *OURS], conversation, mode=mode)


def test_an_image_file_is_checked_image_content(ws):
    (ws / "good.png").write_bytes(picture(extra=chunk(b"tEXt", b"a\0b")) + b"<script>")
    (ws / "bomb.png").write_bytes(picture(rows=bytes(10**7)))

    async def conversation(client):
        return [await client.call_tool("read_file", {"path": p}) for p in ("good.png", "bomb.png")]

    good, bomb = talk([], conversation)
    assert base64.b64decode(good.content[1].data) == picture() and not good.is_error
    assert bomb.is_error and [block.type for block in bomb.content] == ["text"]


def test_it_serves_a_named_jail_and_leaves_it_running(cli):
    write = {"path": "/tmp/left", "content": "by mcp"}
    opened = jail.Jail.start("served", "dev", idle=60)
    try:
        assert not talk(["--name", "served"], lambda c: c.call_tool("write_file", write)).is_error
        assert opened.read_file("/tmp/left") == b"by mcp"
        for option in (["-p", "reader"], ["--read", "/usr"], ["--resume", "last"]):
            refused = cli("mcp", "--name", "served", *option)
            assert refused.returncode == 125 and "cannot go with --name" in refused.stderr
    finally:
        opened.stop()
    gone = cli("mcp", "--name", "served")
    assert (gone.returncode, gone.stdout) == (125, "") and "served" in gone.stderr


def test_a_named_jail_runs_cells_and_may_stop_under_the_server():
    need(importlib.util.find_spec("ipykernel"), "the python extra")
    opened = jail.Jail.start("served", "dev", read=[sys.prefix, sys.base_prefix], idle=60)

    async def conversation(client):
        cell = await client.call_tool("run_python", {"code": "open('/tmp/left').read()"})
        assert cell.structured_content["value"] == "'by python'"
        opened.stop()
        calls = {"run_python": {"code": "1"}, "run_command": {"command": ["true"]}, "list_dir": {}}
        for name, arguments in calls.items():
            late = await client.call_tool(name, arguments)
            assert late.is_error and late.structured_content is None

    try:
        opened.write_file("/tmp/left", b"by python")
        talk(["--name", "served"], conversation)
    finally:
        opened.stop()


def test_it_resumes_a_stage(ws):
    jail.run(["sh", "-c", "printf staged >new"], "dev", stage=True)
    options = ["-p", "dev", "--resume", "last"]
    read = talk(options, lambda client: client.call_tool("read_file", {"path": "new"}))
    assert read.content[0].text == "staged" and not (ws / "new").exists()
