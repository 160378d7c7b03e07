"""Reading and writing files of settings, in JSON or in TOML as the name says."""

import datetime
import json
import tomllib

from jail.features.agent_settings.bundle import Table

_MAX_TOML = 1 << 20
_MAX_WITH_COMMENTS = 1 << 17  # json5 is slow.


def parse(name: str, data: bytes) -> Table:
    """Raises ValueError. An empty file is an empty table."""
    text = data.decode("utf-8-sig")
    try:
        table = _toml(text) if name.endswith(".toml") else _json(text.strip() or "{}")
    except RecursionError:
        raise ValueError("its values are nested too deeply") from None
    if not isinstance(table, dict):
        raise ValueError("it holds no JSON object")
    return table


def _toml(text: str) -> object:
    if len(text) > _MAX_TOML:
        raise ValueError("it is larger than the limit of 1 MiB")
    return tomllib.loads(text)


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        if len(text) > _MAX_WITH_COMMENTS:
            raise
    import json5

    return json5.loads(text)


def dump(name: str, table: Table) -> str:
    if name.endswith(".toml"):
        return _toml_table(table, ())
    return json.dumps(table, indent=2) + "\n"


def _toml_table(table: Table, path: tuple[str, ...]) -> str:
    text = f"\n[{'.'.join(map(_toml_key, path))}]\n" if path else ""
    inner = {key: value for key, value in table.items() if isinstance(value, dict)}
    text += "".join(f"{_toml_pair(key, table[key])}\n" for key in table if key not in inner)
    return text + "".join(_toml_table(value, (*path, key)) for key, value in inner.items())


def _toml_pair(key: str, value: object) -> str:
    return f"{_toml_key(key)} = {_toml_value(value)}"


def _toml_key(key: str) -> str:
    return key if key.isascii() and key.isidentifier() else _toml_value(key)


def _toml_value(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(_toml_pair(*pair) for pair in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml_value, value)) + "]"
    if isinstance(value, datetime.date | datetime.time | float):
        return str(value)
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
