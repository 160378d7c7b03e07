"""A short reader for plain command lines. Importing click takes longer than running a command.

Help, mistakes and the rarer spellings are left to click, which reads the same tables.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any


class Option:
    def __init__(self, spellings: str, metavar: str | None, help: str, repeats: bool = False):
        """`metavar` is None for a switch."""
        self.spellings, self.metavar, self.help, self.repeats = spellings, metavar, help, repeats
        self.name = spellings.rpartition("--")[2].replace("-", "_")

    @property
    def default(self) -> object:
        if self.repeats:
            return ()
        return None if self.metavar else False


CWD = Option("--cwd", "DIR", "Start in DIR, which is relative to the workspace.")
ENV = Option("--env", "NAME[=VALUE]", "Set a variable, or pass one of yours.", True)
AS = Option("--as", "USER[:GROUP]", "Run as this user of the image; 'image' means its USER.")
TIMEOUT = Option("--timeout", "30s", 'Wall time. "none" lifts any limit.')
JSON = Option("--json", None, "Capture the output and print one Result.")


def by_spelling(table: Sequence[Option]) -> dict[str, Option]:
    return {word: option for option in table for word in option.spellings.split()}


def parse(table: Sequence[Option], words: Sequence[str]) -> dict[str, Any] | None:
    """What click would make of whole options and then a command. None for anything else."""
    known, rest = by_spelling(table), list(words)
    given: dict[str, Any] = {option.name: option.default for option in table}
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        if not rest or not (option := known.get(word)):
            return None
        value = rest.pop(0) if option.metavar else True
        given[option.name] = (*given[option.name], value) if option.repeats else value
    return given | {"command": tuple(rest)} if rest else None


def variables(entries: Sequence[str]) -> dict[str, str]:
    """The values of --env. A bare name takes the caller's value, if it has one."""
    found = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if equals:
            found[name] = value
        elif name in os.environ:
            found[name] = os.environ[name]
    return found
