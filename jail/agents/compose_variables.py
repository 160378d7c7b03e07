"""The variables of a compose file: `${NAME:-default}`, `.env` and `env_file`."""

import io
import os
import re
from collections.abc import Collection, Mapping

from dotenv.parser import parse_stream

_REFERENCE = re.compile(
    r"\$(?:(?P<dollar>\$)|(?P<bare>[A-Za-z_]\w*)|\{(?P<name>[A-Za-z_]\w*)(?P<test>:?[-+?]|(?=\}))"
    r"|(?P<bad>\{))",
    re.ASCII,
)
_LONGEST = 1 << 17  # The kernel's limit for one variable or argument.


class Variables:
    """`given` come from the harness. Of the caller's own, a task may read only those in `kept`."""

    def __init__(self, given: Mapping[str, str], kept: Collection[str]) -> None:
        self._given, self._kept = given, kept
        self._from_files: dict[str, str] = {}

    def get(self, name: str) -> str | None:
        if name in self._given:
            return self._given[name]
        if name in os.environ and name not in self._kept:  # Docker would use it, secret or not.
            raise ValueError(
                f"it reads your variable {name}; unset that, or list it in the profile's env.keep"
            )
        return os.environ.get(name, self._from_files.get(name))

    def expand(self, text: str) -> str:
        done, position = "", 0
        while found := _REFERENCE.search(text, position):
            done += text[position : found.start()]
            position = found.end()
            if found["bad"]:
                raise ValueError(f"{text!r:.80} has a malformed ${{...}}")
            if found["name"]:
                end = _closing_brace(text, position)
                done += self._choose(found["name"], found["test"], text[position:end])
                position = end + 1
            else:
                done += found["dollar"] or self.get(found["bare"]) or ""
            if len(done) > _LONGEST:
                raise ValueError(f"{text!r:.80} expands to more than {_LONGEST} characters")
        return done + text[position:]

    def _choose(self, name: str, test: str, other: str) -> str:
        value = self.get(name)
        is_set = bool(value) if test.startswith(":") else value is not None
        if test.endswith("+"):
            return self.expand(other) if is_set else ""
        if test.endswith("?") and not is_set:
            raise ValueError(f"it needs the variable {name}: {other:.200}")
        return (value or "") if is_set else self.expand(other)

    def load(self, text: str) -> dict[str, str]:
        """Add those of a file of `NAME=VALUE` lines, and return them."""
        found = {}
        for line in parse_stream(io.StringIO(text)):
            if line.error:
                raise ValueError(f"line {line.original.line} is not NAME=VALUE")
            if line.key is None:
                continue
            if line.value is None:
                value = self.get(line.key)
            elif line.original.string.partition("=")[2].lstrip().startswith("'"):
                value = line.value
            else:
                value = self.expand(line.value.replace("\\$", "$$"))
            if value is not None:
                found[line.key] = self._from_files[line.key] = value
        return found

    def copy(self) -> "Variables":
        twin = Variables(self._given, self._kept)
        twin._from_files = dict(self._from_files)
        return twin


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for position in range(start, len(text)):
        depth += {"{": 1, "}": -1}.get(text[position], 0)
        if not depth:
            return position
    raise ValueError(f"{text!r:.80} has a ${{ without its }}")
