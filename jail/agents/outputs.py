"""The JSON Schema of each tool's `Reply.data`.

Some MCP clients show a model this data in place of the text, so it leaves out nothing that the
text would have told.
"""

from typing import Any, get_args

from jail.result import Status

Schema = dict[str, Any]

_STRING, _INTEGER, _BOOLEAN = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}
_NOTES = _STRING | {"description": "What the sandbox has to say, such as why it refused something."}
_NEXT = {
    "type": ["integer", "null"],
    "description": "The offset of the next page, if there is one.",
}


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


_RUN: dict[str, Schema] = {
    "status": {"type": "string", "enum": list(get_args(Status))},
    "exit_code": _INTEGER,
    "stdout": _STRING,
    "stderr": _STRING,
    "truncated": _BOOLEAN | {"description": "Some of the output was left out."},
    "duration": {"type": "number", "description": "In seconds."},
    "notes": _NOTES,
}
_RESULT = _object(is_value=_BOOLEAN, text=_STRING, html=_STRING, json={"description": "Any JSON."})

RUN_COMMAND = _object(**_RUN)
RUN_PYTHON = _object(
    **_RUN,
    value={"type": ["string", "null"], "description": "The last expression's repr."},
    error=_object(name=_STRING, value=_STRING, traceback=_STRING) | {"type": ["object", "null"]},
    results={"type": "array", "items": _RESULT | {"required": ["is_value"]}},
)
READ_FILE = _object(content=_STRING, next_offset=_NEXT, notes=_NOTES)
LIST_DIR = _object(entries={"type": "array", "items": _STRING}, next_offset=_NEXT)
WRITE_FILE = _object(path=_STRING, bytes=_INTEGER)
