"""A scripted model on loopback, behind a proxy that stands in for the whole internet.

jail is given it as the host's proxy, so the shipped profiles are tested with their real host names
and nothing leaves this machine. The model has the agent run one shell command, then says DONE.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
import uuid

from servers import Handler, Server

DONE = "The mock is done."
# `jail`, on a host that looks up no names, as behind a company's proxy.
JAIL_WITHOUT_DNS = [
    sys.executable,
    "-c",
    "import runpy, socket; look_up = socket.getaddrinfo; "
    "socket.getaddrinfo = lambda *a, **k: look_up(*a, **k | {'flags': socket.AI_NUMERICHOST}); "
    "runpy.run_module('jail', run_name='__main__')",
]


def _anthropic(command):
    if command:
        block = {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", "name": "Bash", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps({"command": command})}
    else:
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": DONE}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{uuid.uuid4().hex}", "role": "assistant", "model": "mock", "content": []}
    reason = "tool_use" if command else "end_turn"
    return [
        {"type": "message_start", "message": message | {"type": "message", "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage},
        {"type": "message_stop"},
    ]


def _openai(command):
    content = [{"type": "output_text", "text": DONE}]
    item = {"type": "message", "role": "assistant", "content": content}
    if command:
        arguments = json.dumps({"cmd": command, "login": False, "yield_time_ms": 30000})
        item = {"type": "function_call", "name": "exec_command", "arguments": arguments}
        item["call_id"] = f"call_{uuid.uuid4().hex}"
    return [
        {"type": "response.created", "response": {"id": "mock"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "mock"}},
    ]


def _google(command):
    part = {"text": DONE}
    if command:
        part = {"functionCall": {"name": "run_shell_command", "args": {"command": command}}}
    content = {"role": "model", "parts": [part]}
    return [{"candidates": [{"content": content, "finishReason": "STOP"}]}]


_APIS = {"/v1/messages": _anthropic, "/v1/responses": _openai, ":streamGenerateContent": _google}


class _Internet(Handler):
    def do_CONNECT(self):
        self.server.hosts.append(self.path)
        if port := self.server.tunnels.get(self.path):
            self.path = f"127.0.0.1:{port}"
            super().do_CONNECT()
            return
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        context = self.server.authority.context_for(self.path.rpartition(":")[0])
        with context.wrap_socket(self.connection, server_side=True) as secured:
            _Internet(secured, self.client_address, self.server, directory=self.directory)
        self.close_connection = True

    def do_GET(self):
        if self.headers["Upgrade"]:
            self.reply(426)  # Codex then does without a WebSocket.
        elif self.path.endswith("/hello"):  # Claude Code checks that it is online.
            self.reply(200)
        else:
            super().do_GET()

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode(errors="replace")
        path = self.path.partition("?")[0]
        api = next((api for ending, api in _APIS.items() if path.endswith(ending)), None)
        if api is None:
            self.reply(404)
            return
        self.server.prompts.append((str(self.headers), body))
        has_tools = any(
            f'"{tool}"' in body for tool in ("Bash", "exec_command", "run_shell_command")
        )
        command = self.server.commands.pop(0) if has_tools and self.server.commands else None
        stream = ""
        for event in api(command):
            if "type" in event:
                stream += f"event: {event['type']}\n"
            stream += f"data: {json.dumps(event)}\n\n"
        self.reply(200, stream.encode(), Content_Type="text/event-stream")


@contextlib.contextmanager
def internet(directory, authority):
    """Every host serves `directory` and the model, except those put into `tunnels`."""
    with Server(directory, handler=_Internet) as server:
        server.authority, server.tunnels = authority, {}
        server.hosts, server.prompts, server.commands = [], [], []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def offline(argv, commands):
    """Run Claude Code outside any jail, on a network that has only a loopback and the model.

    Returns the last request that the model got.
    """
    alone = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]
    command = [*alone, sys.executable, __file__, json.dumps(commands), *argv]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0 and DONE in done.stdout, done
    return done.stdout.splitlines()[-1]


if __name__ == "__main__":
    with internet(".", None) as model:
        model.commands += json.loads(sys.argv[1])
        env = {name: os.environ[name] for name in ("PATH", "HOME")}
        env |= {"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_API_KEY": "fake"}
        env |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
        subprocess.run(sys.argv[2:], env=env, check=True)
        print(json.dumps(json.loads(model.prompts[-1][1])["messages"]))
