"""Runs in the jail, on the jail's Python: a Jupyter kernel, and a thread that relays for it.

It is sent as source and imports nothing of ours. One process, so `exec.spawn = false` can hold.
A line in is {"cell", "code"}. A line out is {"cell", "kind", "data"}, and `data` is a string:

    stdout, stderr, traceback    a piece of that text
    error_name, error_value      of the exception
    png, html, json, plain       a form of the next result; png comes first, and plain in pieces
    too_long                     in place of a form that no line can hold
    display, value               the end of a result
    done                         the end of the cell

Cell 0 is the start-up. Cells can tamper with all of this, so the host trusts none of it.
"""

import contextlib
import json
import os
import queue
import tempfile
import threading
import time
import traceback
from typing import Any

PIECE = 1 << 16
LONGEST_FORM = 5 << 20  # As escaped in a line.


class Relay:
    def __init__(self) -> None:
        self.cell = 0
        self.requests, self.replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
        null = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1, 2):
            os.dup2(null, fd)

    def send(self, kind: str, data: str = "") -> None:
        self.replies.write(json.dumps({"cell": self.cell, "kind": kind, "data": data}) + "\n")
        self.replies.flush()

    def say(self, kind: str, text: str) -> None:
        for start in range(0, len(text), PIECE):
            self.send(kind, text[start : start + PIECE])

    def until_exit(self, work: Any, *arguments: Any) -> None:
        try:
            work(*arguments)
        except BaseException:
            self.say("traceback", traceback.format_exc())
            os._exit(1)
        os._exit(0)

    def run_kernel(self) -> None:
        from ipykernel.kernelapp import IPKernelApp
        from tornado.ioloop import PeriodicCallback

        place = tempfile.mkdtemp(prefix="kernel-")
        os.environ["IPYTHONDIR"] = place
        app: Any = IPKernelApp.instance()
        app.initialize(
            [
                "--transport=ipc",  # A port could be published to the host.
                f"--ip={place}/socket",
                f"--f={place}/connection.json",
                "--HistoryManager.enabled=False",
                "--InteractiveShell.xmode=Plain",
            ]
        )
        # What a child process wrote is read by a thread, which must get its turn before the end.
        app.shell.events.register("post_execute", lambda: time.sleep(0.02))
        # ipykernel's interrupt of an `await` does not wake its loop, so something else must.
        PeriodicCallback(lambda: None, 250).start()
        arguments = (self.serve, app.abs_connection_file)
        threading.Thread(target=self.until_exit, args=arguments, daemon=True).start()
        app.start()

    def serve(self, connection_file: str) -> None:
        from jupyter_client.blocking.client import BlockingKernelClient

        client = BlockingKernelClient(connection_file=connection_file)
        client.load_connection_file()
        client.start_channels(stdin=False, hb=False, control=False)
        client.wait_for_ready()
        self.send("done")
        for line in self.requests:
            request = json.loads(line)
            self.cell = request["cell"]
            if not self.execute(client, request["code"]):
                return
            self.send("done")

    def execute(self, client: Any, code: str) -> bool:
        """False if the cell called exit()."""
        sent = client.execute(code, allow_stdin=False, stop_on_error=False)
        while True:
            message = client.get_iopub_msg()
            self.forward(message["msg_type"], message["content"])
            idle = message["content"].get("execution_state") == "idle"
            if idle and message["parent_header"].get("msg_id") == sent:
                break
        with contextlib.suppress(queue.Empty):  # An ill-timed interrupt loses the reply.
            payload = client.get_shell_msg(timeout=0.5)["content"].get("payload", ())
            for item in payload:
                self.forward("display_data", item)  # As `name?` answers.
            return all(item.get("source") != "ask_exit" for item in payload)
        return True

    def forward(self, kind: str, content: Any) -> None:
        if kind == "stream":
            self.say("stderr" if content["name"] == "stderr" else "stdout", content["text"])
        elif kind == "error":
            self.send("error_name", str(content["ename"])[:PIECE])
            self.send("error_value", str(content["evalue"])[:PIECE])
            self.say("traceback", "\n".join(content["traceback"]) or content["ename"])
        elif kind in ("execute_result", "display_data", "update_display_data"):
            self.send_forms(content.get("data", {}))
            self.send("value" if kind == "execute_result" else "display")

    def send_forms(self, shown: Any) -> None:
        if "image/png" in shown:
            self.send("png", str(shown["image/png"])[:LONGEST_FORM])
        if "text/html" in shown:
            self.send_whole("html", str(shown["text/html"]))
        if "application/json" in shown:
            self.send_whole("json", json.dumps(shown["application/json"]))
        if "text/plain" in shown:
            self.send("plain")  # Even an empty text is a form.
            self.say("plain", str(shown["text/plain"]))

    def send_whole(self, kind: str, text: str) -> None:
        if len(text) <= LONGEST_FORM and len(json.dumps(text)) <= LONGEST_FORM:
            self.send(kind, text)
        else:
            self.send("too_long")


if __name__ == "__main__":
    relay = Relay()
    relay.until_exit(relay.run_kernel)
