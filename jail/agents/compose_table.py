"""A compose file's YAML, as tables whose keys are taken one by one. What is left is refused."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml

from jail.agents.compose_variables import Variables

_MOST_ALIASES = 32  # Merges of merges multiply.
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = re.compile(f"{_NUMBER}({'|'.join(_SECONDS)})")


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text. PyYAML's YAML 1.1 would make `no` false, and `22:22` a number."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, form) for tag, form in listed if tag.endswith((":null", ":merge"))]
        for first, listed in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def parse(text: str) -> object:
    if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)) > _MOST_ALIASES:
        raise ValueError(f"it has more than {_MOST_ALIASES} aliases")
    return yaml.load(text, _Loader)


class Table:
    """Each method raises ValueError, and gives None for a key that is absent."""

    def __init__(self, content: object, place: str, variables: Variables) -> None:
        if not isinstance(content, dict | None):
            raise ValueError(f"{place or 'the file'} is not a mapping")
        self.left: dict[Any, Any] = dict(content or {})
        self._place, self._variables = place, variables

    def name(self, key: str) -> str:
        return f"{self._place}.{key}".lstrip(".")

    @contextmanager
    def table(self, key: str) -> Iterator["Table"]:
        inner = Table(self.left.pop(key, None), self.name(key), self._variables)
        yield inner
        inner.refuse_the_rest()

    def refuse_the_rest(self) -> None:
        if unknown := [self.name(key) for key in map(str, self.left) if not key.startswith("x-")]:
            raise ValueError(f"a jail cannot reproduce {', '.join(unknown):.300}")

    def ignore(self, *keys: str) -> None:
        for key in keys:
            self.left.pop(key, None)

    def _expanded(self, key: str, value: object) -> str:
        if not isinstance(value, str):
            raise ValueError(f"{self.name(key)} is not a string")
        return self._variables.expand(value)

    def text(self, key: str) -> str | None:
        value = self.left.pop(key, None)
        return None if value is None else self._expanded(key, value)

    def texts(self, key: str) -> tuple[str, ...] | None:
        """A list, or one string."""
        if (value := self.left.pop(key, None)) is None:
            return None
        listed = value if isinstance(value, list) else [value]
        return tuple(self._expanded(key, each) for each in listed)

    def words(self, key: str) -> tuple[str, ...] | None:
        """A list, or a string that is split as a shell would."""
        if isinstance(self.left.get(key), str):
            return tuple(shlex.split(self.text(key) or ""))
        return self.texts(key)

    def one_of(self, key: str, *known: str) -> str | None:
        if (value := self.text(key)) and value.lower() not in known:
            raise ValueError(f"a jail cannot reproduce {self.name(key)}: {value:.80}")
        return value.lower() if value else None

    def flag(self, key: str) -> bool:
        return self.one_of(key, "true", "yes", "on", "false", "no", "off") in ("true", "yes", "on")

    def _matched(self, key: str, form: str, example: str) -> re.Match[str] | None:
        if not (value := self.text(key)):
            return None
        if not (found := re.fullmatch(form, value.lower(), re.ASCII)):
            raise ValueError(f"{self.name(key)} is {value!r:.80}, and should be like {example}")
        return found

    def number(self, key: str) -> float | None:
        found = self._matched(key, f"-?{_NUMBER}", "2")
        return float(found[0]) if found else None

    def size(self, key: str) -> int | None:
        found = self._matched(key, f"{_NUMBER} ?([kmgt]?)i?b?", "512m")
        return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " ")) if found else None

    def duration(self, key: str) -> float | None:
        if not (found := self._matched(key, f"0|({_DURATION_PART.pattern})+", "1m30s")):
            return None
        return sum(float(n) * _SECONDS[unit] for n, unit in _DURATION_PART.findall(found[0]))

    def pairs(self, key: str) -> dict[str, str]:
        """A mapping, or a list of NAME=VALUE. A name alone takes the variable of that name."""
        given: dict[str, str | None] = {}
        if isinstance(self.left.get(key), dict):
            with self.table(key) as inner:
                given = {str(name): inner.text(name) for name in list(inner.left)}
        for line in self.texts(key) or ():
            name, has_value, value = line.partition("=")
            given[name] = value if has_value else None
        filled = {k: self._variables.get(k) if v is None else v for k, v in given.items()}
        return {name: value for name, value in filled.items() if value is not None}
