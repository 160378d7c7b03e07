"""Reading a settings file into dotted keys, and what each tool's reader makes of those."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

import json5

from jail.policy import profile_files, schema, values

_MAX_BYTES = 128 << 10  # json5 is pure Python, and reads about this much in a few seconds.

Settings = dict[str, Any]


class Source(NamedTuple):
    """A tool's settings in the terms of sandbox-runtime, on which the others are modelled."""

    tool: str
    settings: Settings
    unenforced: tuple[str, ...] = ()  # Restrictions of a kind that a jail does not have.
    denials_win: bool = False  # Whether denyRead also beats a grant that lies deeper.
    hides_workspace: bool = False


def read(path: str) -> dict[str, Any]:
    """JSON, which may have comments and trailing commas."""
    data = profile_files.read_limited(path)
    if len(data) > _MAX_BYTES:
        raise ValueError(f"a settings file can have at most {_MAX_BYTES >> 10} KiB")
    try:
        document = json5.loads(data.decode(json.detect_encoding(data)), object_pairs_hook=_once)
        document = json.loads(json.dumps(document))  # json5 leaves surrogate pairs unjoined.
    except RecursionError:
        raise ValueError("values are nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"cannot read it as JSON: {error}".replace("<string>:", "line ")) from None
    if not isinstance(document, dict):
        raise ValueError("the settings must be an object")
    return document


def _once(pairs: Any) -> dict[str, Any]:
    """Otherwise a second denyRead would silently replace the first."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and key != "//":  # That one is how people write a comment in plain JSON.
            raise ValueError(f"the key {values.shown(key)} appears twice; merge the two")
        found[key] = value
    return found


def flatten(document: dict[str, Any], tables: Collection[str]) -> Settings:
    """A null is the same as no key."""
    flat: Settings = {}
    for name, value in document.items():
        if name not in tables:
            flat[json.dumps(name) if "." in name else name] = value  # Not to pass for a nested key.
        elif isinstance(value, dict):
            flat |= {f"{name}.{key}": item for key, item in value.items()}
        elif value is not None:
            raise ValueError(f"{name} must be an object")
    return {key: value for key, value in flat.items() if value is not None}


def listed(settings: Settings, key: str, item: Any = values.path) -> tuple[Any, ...]:
    return tuple(schema.checked(values.list_of(item), settings.get(key, []), key))


def extend(settings: Settings, key: str, *more: str) -> None:
    settings[key] = [*listed(settings, key, values.text), *more]


def refuse_braces(glob: str, where: str) -> None:
    """For tools in which `{a,b}` is a choice: taken as a name, the denial would match nothing."""
    if "{" in glob and "," in glob:
        raise ValueError(f"cannot express {values.shown(glob)} in {where}; list each choice")
