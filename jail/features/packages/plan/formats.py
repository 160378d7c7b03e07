"""Reading and writing the formats of settings. A parser raises ValueError for bad input."""

import json
import re
from typing import Any

Table = dict[str, Any]


def table(value: object) -> Table:
    if value in (None, ""):
        return {}
    if not isinstance(value, dict):
        raise ValueError("a table was expected")
    return {str(key): item for key, item in value.items()}


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def merged(weak: Table, strong: Table, *, strong_first: bool = False) -> Table:
    """Tables are merged, lists are joined, and any other value is replaced."""
    result = dict(weak)
    for key, value in strong.items():
        old = result.get(key)
        if isinstance(old, dict) and isinstance(value, dict):
            value = merged(old, value, strong_first=strong_first)
        elif isinstance(old, list) and isinstance(value, list):
            value = value + old if strong_first else old + value
        result[key] = value
    return result


def parse_toml(text: str) -> Table:
    import tomllib

    return tomllib.loads(text)


def as_toml(settings: Table) -> str:
    return "".join(f"{_toml(key)} = {_toml(value)}\n" for key, value in settings.items())


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(k)} = {_toml(item)}" for k, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=lambda date: date.isoformat())


def parse_yaml(text: str, *, typed: bool = False) -> Table:
    """Unless `typed`, every value is text, so a token of digits stays as it is written."""
    import yaml  # type: ignore[import-untyped,unused-ignore]

    try:
        return table(yaml.load(text, yaml.SafeLoader if typed else yaml.BaseLoader))
    except yaml.YAMLError:
        raise ValueError("not YAML") from None


def as_yaml(settings: Table) -> str:
    return json.dumps(settings, indent=2, default=str) + "\n" if settings else ""


def parse_npmrc(text: str) -> Table:
    settings: Table = {}
    for line in map(str.strip, text.splitlines()):
        if re.fullmatch(r"\[[^\]]*\]", line):  # npm has no use for what is in a section.
            break
        if line and line[0] not in ";#":
            name, equals, rest = line.partition("=")
            key, value = _unquoted(name), _unquoted(rest) if equals else "true"
            if key.endswith("[]"):
                settings[key[:-2]] = values = listed(settings.get(key[:-2]))
                values.append(value)
            else:
                settings[key] = value
    return settings


def _unquoted(text: str) -> str:
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        try:
            return str(json.loads(text))
        except ValueError:
            return text[1:-1]
    return re.sub(r"\\([\\;#])|[;#].*", lambda found: found[1] or "", text).strip()


def as_npmrc(settings: Table) -> str:
    return "".join(
        f"{key}{'[]' * isinstance(value, list)}={json.dumps(item)}\n"
        for key, value in settings.items()
        for item in listed(value)
    )


def parse_yarnrc(text: str) -> Table:
    """Yarn 1's own format: a key and a value on each line, either of which may be in quotes."""
    word = r'"(?:[^"\\]|\\.)*"|[^\s"#]\S*?'
    pairs = re.findall(rf"(?m)^({word}):?[ \t]+({word})[ \t]*(?:#.*)?$", text)
    return {_unquoted(key): _unquoted(value) for key, value in pairs}


def as_yarnrc(settings: Table) -> str:
    return "".join(
        f"{json.dumps(key)} {value if value in ('true', 'false') else json.dumps(value)}\n"
        for key, value in settings.items()
    )


def parse_netrc(text: str) -> Table:
    """The user and password of each machine. The `default` entry names no host, so is left out."""
    text = re.sub(r"(?ms)^\s*#.*?$|^\s*macdef\s.*?(\n\n|\Z)", "", text)
    found = re.findall(r'"((?:[^"\\]|\\.)*)"|(\S+)', text)
    words = iter(plain or re.sub(r"\\(.)", r"\1", quoted) for quoted, plain in found)
    machines: Table = {}
    entry: Table = {}
    for word in words:
        if word in ("machine", "default"):
            entry = {}
            if word == "machine":
                machines.setdefault(next(words, "").lower(), entry)
        elif word in ("login", "password", "account"):
            entry[word] = next(words, "")
    return machines
