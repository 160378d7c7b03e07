"""`run_python`: an Interpreter's cells, put into words for a model."""

import dataclasses
import functools
import json
from typing import Any

from jail import Jail
from jail.agents import adapting, outputs, reply, tool
from jail.agents.cell import uncoloured
from jail.agents.execution import Execution
from jail.agents.interpreter import Interpreter
from jail.agents.reply import Reply
from jail.agents.tool import Arguments, BadCall, Call, Tool

MAX_CODE = 100_000
_DESCRIPTION = (
    "Run Python in a Jupyter kernel in the sandbox. Variables persist between calls. Returns what "
    "it prints, the value of its last expression, any error, and matplotlib figures as images."
)


def offered(jail: Jail, interpreter: Interpreter, room: int) -> Tool:
    parameters = {
        "code": tool.string("The code of one cell."),
        "timeout": tool.timeout_parameter(jail.profile.timeout),
    }
    perform = functools.partial(_perform, jail, interpreter, room)
    return Tool("run_python", _DESCRIPTION, parameters, ("code",), perform, outputs.RUN_PYTHON)


def _perform(
    jail: Jail, interpreter: Interpreter, room: int, arguments: Arguments, call: Call
) -> Reply:
    if len(code := arguments["code"]) > MAX_CODE:
        raise BadCall(f"code is longer than {MAX_CODE} characters")
    cell = interpreter.run_code(
        code,
        timeout=adapting.shorter(jail, arguments.get("timeout")),
        on_stdout=call.on_output,
        on_stderr=call.on_output,
        cancel=call.cancel,
    )
    failed = cell.exit_code != 0
    traceback = cell.error.traceback if cell.error else ""
    traceback = reply.shortened(traceback, room // 2, "traceback" in cell.truncated)
    output = uncoloured(cell.output)
    output = reply.shortened(output, room - len(traceback), "output" in cell.truncated)
    before = "The kernel had ended, so earlier variables are lost." if cell.restarted else ""
    after = reply.lines(
        *(f"[{note}]" for note in cell.left_out),
        cell.note,
        reply.explanation(cell.denials, failed, cell.hints),
    )
    images = tuple(result.png for result in cell.results if result.png)
    nothing = "[no text output]" if images else "[no output]"
    data = _data(cell, traceback, room) | {"notes": reply.lines(before, after)}
    return Reply(reply.lines(before, output, traceback, after) or nothing, failed, images, data)


def _data(cell: Execution, traceback: str, room: int) -> dict[str, Any]:
    """The texts share the room that the traceback leaves, and whole results get the rest."""
    whole = {"stdout": cell.stdout, "stderr": cell.stderr, "value": cell.value or ""}
    left, truncated = room - len(traceback), bool(cell.truncated)
    texts: dict[str, str] = {}
    for name in sorted(whole, key=lambda name: len(whole[name])):
        share, text = left // (len(whole) - len(texts)), uncoloured(whole[name])
        texts[name] = reply.shortened(text, share, name in cell.truncated)
        left, truncated = left - len(texts[name]), truncated or len(text) > share
    results = []
    for result in cell.results:
        forms = {"text": result.text, "html": result.html, "json": result.json}
        kept: dict[str, Any] = {"is_value": result.is_value}
        for form, content in forms.items():
            if content is None or (form == "text" and result.is_value):
                continue
            if (size := len(json.dumps(content))) <= left:
                kept[form], left = content, left - size
            else:
                truncated = True
        if len(kept) > 1:
            results.append(kept)
    error = None
    if cell.error:
        brief = reply.shortened(cell.error.value, 500)
        error = dataclasses.asdict(cell.error) | {"value": brief, "traceback": traceback}
    return {
        "status": cell.status,
        "exit_code": cell.exit_code,
        **texts,
        "value": None if cell.value is None else texts["value"],
        "error": error,
        "results": results,
        "truncated": truncated,
        "duration": cell.duration,
    }
