"""One tool: its schema, and the check of a model's arguments against that."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jail import Cancellation
from jail.agents.reply import Reply
from jail.text import show_duration

Arguments = dict[str, Any]


class BadCall(Exception):
    """The model's mistake, in words that let it try again."""


class Call(NamedTuple):
    """How a caller stops a tool, and sees its output as it comes."""

    cancel: Cancellation
    on_output: Callable[[str], object] | None = None


class Tool(NamedTuple):
    """The first parameter is what the call is about."""

    name: str
    description: str
    parameters: Mapping[str, Mapping[str, Any]]
    required: tuple[str, ...]
    perform: Callable[[Arguments, Call], Reply]
    output_schema: dict[str, Any]
    read_only: bool = False

    def schema(self) -> dict[str, Any]:
        return {
            "type": "object",
            "properties": json.loads(json.dumps(self.parameters)),  # The caller's to change.
            "required": list(self.required),
            "additionalProperties": False,
        }

    def checked(self, given: object) -> Arguments:
        """A private copy of the arguments. Null counts as absent, as many models send it."""
        arguments = {}
        for name, value in _parsed(given).items():
            if name not in self.parameters:
                raise BadCall(f"there is no argument {name!r}, only {', '.join(self.parameters)}")
            if value is not None:
                fits, wanted = _TYPES[self.parameters[name]["type"]]
                if not fits(value):
                    raise BadCall(f"{name} must be {wanted}")
                arguments[name] = list(value) if isinstance(value, list | tuple) else value
        if missing := [name for name in self.required if name not in arguments]:
            raise BadCall(f"{missing[0]} is required")
        return arguments

    def summary(self, arguments: Arguments) -> str:
        """For the audit log. Nothing is quoted, since that would hide a secret from redaction."""
        subject = arguments.get(next(iter(self.parameters)), [])
        return " ".join([self.name, *(subject if isinstance(subject, list) else [subject])])


def string(description: str) -> dict[str, Any]:
    return {"type": "string", "description": description}


def timeout_parameter(limit: float | None) -> dict[str, Any]:
    most = f" The default, and the most, is {limit:g}." if limit else ""
    return {"type": "number", "description": f"Seconds to allow.{most}"}


def timed_out(seconds: float, limit: float | None) -> str:
    whose = ", the most that the sandbox's policy allows" if seconds == limit else ""
    return f"Timed out after {show_duration(seconds)}{whose}."


def _parsed(given: object) -> Mapping[Any, Any]:
    if isinstance(given, str):
        try:
            given = json.loads(given.strip() or "{}")
        except (ValueError, RecursionError) as error:
            raise BadCall(f"the arguments are not valid JSON: {error}") from None
    if not isinstance(given, Mapping | None):
        raise BadCall("the arguments must be a JSON object")
    return given or {}


def _is_text(value: object) -> bool:
    """JSON can spell half of a surrogate pair, which no file or command line can hold."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value


_TYPES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "string": (_is_text, "a string of valid Unicode"),
    "number": (lambda v: type(v) in (int, float) and 0 < v < math.inf, "a number above 0"),
    "integer": (lambda v: type(v) is int and 0 <= v < 2**63, "a whole number, 0 or more"),
    "array": (
        lambda v: isinstance(v, list | tuple) and all(map(_is_text, v)),
        'an array of strings, such as ["ls", "-l"]; no shell splits or expands it',
    ),
}
