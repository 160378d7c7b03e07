"""Checkers for single profile values. Each returns the clean value or raises ValueError."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

_QUANTITY = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})\s*([a-z]*)\s*")
_BYTES = {"": 1, "b": 1} | {
    letter + suffix: 1024**power
    for power, letter in enumerate("kmgt", 1)
    for suffix in ("", "b", "i", "ib")
}
_SECONDS = {
    unit: seconds
    for seconds, units in (
        (0.001, "ms msec msecs millisecond milliseconds"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
    )
    for unit in units.split()
}
HOME_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")


class Credential(NamedTuple):
    env: str
    hosts: tuple[str, ...]
    file: str | None = None
    optional: bool = False  # Left out, with its hosts, if there is no value.

    @property
    def placeholder(self) -> str:
        return f"jail-placeholder-{self.env}-value"


class RequestTable(NamedTuple):
    """For these hosts, only these requests. Each is a method and a path."""

    hosts: tuple[str, ...]
    allow: tuple[str, ...] = ()
    ask: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()


def shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def nearest(word: str, valid: Iterable[str]) -> str:
    import difflib

    return difflib.get_close_matches(word[:100], list(valid), n=1, cutoff=0)[0]


def _quantity(value: object, units: Mapping[str, float], example: str) -> float | None:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    if isinstance(value, str):
        if value.strip().lower() == "none":
            return None
        match = _QUANTITY.fullmatch(value.lower())
        if match and match[2] in units:
            return float(match[1]) * units[match[2]]
    raise ValueError(f'{shown(value)} is not {example}, or "none"')


def _bounded(number: float, value: object, least: float, most: float, unit: str = "") -> float:
    if not least <= number <= most:
        raise ValueError(f"{shown(value)} is outside {least:.15g} to {most:.15g}{unit}")
    return number


def size(least: int) -> Callable[[object], int | None]:
    def check(value: object) -> int | None:
        number = _quantity(value, _BYTES, 'a size such as "512M"')
        return None if number is None else int(_bounded(number, value, least, 2**49, " bytes"))

    return check


def duration(value: object) -> float | None:
    number = _sum_of_parts(value) if isinstance(value, str) else None
    if number is None:
        number = _quantity(value, {"": 1}, 'a duration such as "30s" or "1h30m"')
    return None if number is None else float(_bounded(number, value, 0.001, 10**9, " seconds"))


def duration_with_unit(value: object) -> float | None:
    """For a span of hours or days, where `7` hardly means seconds, and `1M` may mean a month."""
    if isinstance(value, str) and not re.search(r"[A-LN-Za-z]\s*$", value):
        raise ValueError(f'{shown(value)} needs a clear unit, as in "30m", "8h" or "7d"')
    return duration(value)


def _sum_of_parts(value: str) -> float | None:
    """The seconds in `10 minutes` or `1h30m`. Each part needs a unit, smaller than the last."""
    total, larger, at, spelled = 0.0, float("inf"), 0, value.lower()
    while part := _QUANTITY.match(spelled, at):
        unit = _SECONDS.get(part[2], larger)
        if unit >= larger:
            return None
        total, larger, at = total + float(part[1]) * unit, unit, part.end()
    return total if 0 < at == len(spelled) else None


def cpus(value: object) -> float | None:
    number = _quantity(value, {"": 1}, "a number of CPUs such as 0.5")
    return None if number is None else float(_bounded(number, value, 0.01, 8192))


def count(least: int) -> Callable[[object], int | None]:
    def check(value: object) -> int | None:
        number = _quantity(value, {"": 1}, "a whole number")
        if number is not None and _bounded(number, value, least, 2**21) % 1:
            raise ValueError(f"{shown(value)} is not a whole number")
        return None if number is None else int(number)

    return check


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{shown(value)} is not true or false")
    return value


def prose(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{shown(value)} is not a string")
    return value


def text(value: object) -> str:
    """A string that the kernel can take."""
    if b"\0" in os.fsencode(string := prose(value)):  # UnicodeEncodeError is a ValueError.
        raise ValueError(f"{shown(value)} contains a NUL byte")
    return string


def path(value: object) -> str:
    name = text(os.fsdecode(value) if isinstance(value, os.PathLike | bytes) else value)
    if not 0 < len(name) < 4096:
        raise ValueError("a path must be 1 to 4095 characters long")
    return name


def absolute_path(value: object) -> str:
    if not os.path.isabs(name := path(value)):
        raise ValueError(f"{shown(value)} is not an absolute path")
    return os.path.normpath("/" + name.lstrip("/"))


class Mount(NamedTuple):
    source: str
    target: str
    writable: bool

    @classmethod
    def parse(cls, spelled: str) -> "Mount":
        rest, _, mode = spelled.rpartition(":")
        source, _, target = (rest if mode in ("rw", "ro") else spelled).rpartition(":")
        if not (source and target.startswith("/")):
            raise ValueError(
                f"{shown(spelled)} is not SRC:DST or SRC:DST:rw, with an absolute path as DST"
            )
        return cls(source, absolute_path(target), mode == "rw")


def mount(value: object) -> str:
    source, target, writable = Mount.parse(path(value))
    return f"{source}:{target}:rw" if writable else f"{source}:{target}"


def home_name(value: object) -> str:
    if not isinstance(value, str) or not HOME_NAME.fullmatch(value):
        raise ValueError(
            f"{shown(value)} cannot name a home: it is no path, but 'private', 'project', or up to "
            "64 letters, digits, '.', '_' and '-', starting with a letter or digit"
        )
    return value


def variable_name(value: object) -> str:
    if not (name := text(value)) or "=" in name:
        raise ValueError(f"{shown(value)} is not a variable name")
    return name


def variables(value: object) -> tuple[tuple[str, str], ...]:
    if not isinstance(value, Mapping):
        raise ValueError("expected a table of names and strings")
    return tuple((variable_name(name), _variable(name, item)) for name, item in value.items())


def variable_pairs(value: object) -> tuple[tuple[str, str], ...]:
    """As a Profile holds them. A mapping will do too."""
    if isinstance(value, list | tuple):
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value):
            raise ValueError("expected pairs of a name and a string")
        value = {variable_name(name): item for name, item in value}
    return variables(value)


def _variable(name: str, value: object) -> str:
    """Values may be secret, so the message names only the variable."""
    try:
        return text(os.fspath(value) if isinstance(value, os.PathLike) else value)
    except ValueError:
        raise ValueError(f"the value of {name} must be a string without NUL bytes") from None


def one_of(*choices: str) -> Callable[[object], str]:
    def check(value: object) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"{shown(value)} is not one of: {', '.join(choices)}")
        return value

    return check


def list_of(item: Callable[[Any], T]) -> Callable[[object], tuple[T, ...]]:
    def check(value: object) -> tuple[T, ...]:
        if isinstance(value, Mapping):
            raise ValueError(
                "it is a list, and not one table; a list of tables has [[double brackets]]"
            )
        if not isinstance(value, list | tuple | set | frozenset):
            raise ValueError(f"{shown(value)} is not a list; write [{shown(value)}]")
        return tuple(dict.fromkeys(map(item, value)))

    return check


def restrictions(value: object) -> tuple[str, ...]:
    """Paths and patterns. After a `!` exception, a repeated entry counts again."""
    entries = list_of(path)(value)
    if not any(entry.startswith("!") for entry in entries):
        return entries
    if not isinstance(value, list | tuple):
        raise ValueError("a ! exception depends on the order, so give a list")
    return list_of(path)(value[::-1])[::-1]


def programs(value: object) -> tuple[str, ...] | None:
    """None stands for "any"."""
    return None if value == "any" else list_of(path)(value)


def program_name(value: object) -> str:
    if "/" in (name := path(value)):
        raise ValueError(f"{shown(value)} is not a name on PATH; grant a path with files.read")
    return name


def etc_files(value: object) -> tuple[tuple[str, str], ...]:
    """A table of paths below /etc and their text, or its pairs, as a Profile holds them."""
    try:
        files = dict(value)  # type: ignore[call-overload]
    except (TypeError, ValueError):
        raise ValueError("expected a table of file names and their text") from None
    for name, content in files.items():
        if not re.fullmatch(r"\w[\w.-]{0,99}(/\w[\w.-]{0,99})*", path(name), re.ASCII):
            raise ValueError(f'{shown(name)} is not a path below /etc, such as "tool/config"')
        if len(text(content)) > 1 << 16:
            raise ValueError(f"{name} is longer than 65536 characters")
    return tuple(files.items())


def port(value: object) -> int:
    number = (
        int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 6 else value
    )
    if type(number) is not int or not 0 < number < 65536:
        raise ValueError(f"{shown(value)} is not a port")
    return number


def published_port(value: object) -> int | str:
    """A port, or `OUTSIDE:PORT` where the two differ. Outside port 0 picks a free one."""
    if not isinstance(value, str) or ":" not in value:
        return port(value)
    outer, _, inner = value.partition(":")
    on_host, in_jail = 0 if outer == "0" else port(outer), port(inner)
    return in_jail if on_host == in_jail else f"{on_host}:{in_jail}"


def host(value: object) -> str:
    return _host(text(value))


@functools.lru_cache(maxsize=4096)
def _host(spelled: str) -> str:
    from jail.policy.hosts import Pattern  # Only a profile with hosts pays for `ipaddress`.

    return str(Pattern.parse(spelled))


def credential(value: object) -> Credential:
    if isinstance(value, Credential):
        value = {key: item for key, item in value._asdict().items() if item is not None}
    if not isinstance(value, Mapping):
        raise ValueError("each credential is a [[network.credentials]] table")
    _refuse_unknown_keys(value, Credential._fields)
    if not (value.get("env") and value.get("hosts")):
        raise ValueError("a credential needs `env`, the variable for its placeholder, and `hosts`")
    name, hosts = variable_name(value["env"]), list_of(host)(value["hosts"])
    if not re.fullmatch(r"\w+", name, re.ASCII) or any(h.partition(":")[0] == "*" for h in hosts):
        raise ValueError(f"{shown(name)} needs a plain variable name, and hosts other than *")
    file = path(value["file"]) if "file" in value else None
    return Credential(name, hosts, file, flag(value.get("optional", False)))


def request_table(value: object) -> RequestTable:
    if isinstance(value, RequestTable):
        value = value._asdict()
    if not isinstance(value, Mapping):
        raise ValueError("each entry is a [[network.requests]] table")
    _refuse_unknown_keys(value, RequestTable._fields)
    hosts, *others = (value.get(key, ()) for key in RequestTable._fields)
    if not (hosts and any(others)):
        raise ValueError("each table needs `hosts`, and `allow`, `ask` or `deny`")
    return RequestTable(list_of(host)(hosts), *map(list_of(request_pattern), others))


# A mistyped one would deny nothing. The second line is WebDAV's.
_METHODS = (
    *(
        "*",
        "GET",
        "HEAD",
        "POST",
        "PUT",
        "PATCH",
        "DELETE",
        "OPTIONS",
        "TRACE",
        "QUERY",
        "WEBSOCKET",
    ),
    *("PROPFIND", "PROPPATCH", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK", "REPORT", "SEARCH"),
)


def request_pattern(value: object) -> str:
    method, _, rest = text(value).strip().partition(" ")
    path = rest.strip()
    if not re.fullmatch(r"[A-Za-z-]{1,20}|\*", method) or not path.startswith("/"):
        raise ValueError(f'{shown(value)} is not a method and a path, such as "GET /docs/**"')
    if method.upper() not in _METHODS:
        raise ValueError(
            f"unknown method {shown(method)}; did you mean {nearest(method.upper(), _METHODS)!r}?"
        )
    if re.search("[{}]", path):
        raise ValueError(f"{shown(value)}: braces are no pattern; write a rule for each, or use *")
    names = path.split("/")[1:]
    if re.search(r"[?#;\\]|//", path) or {".", ".."} & set(names) or len(path) > 1024:
        raise ValueError(
            f"{shown(value)}: write a plain path of up to 1024 characters, with no query"
        )
    if any("**" in name and name != "**" for name in names):
        raise ValueError(f"{shown(value)}: ** must stand alone between slashes")
    return f"{method.upper()} {path}"


def _refuse_unknown_keys(table: Mapping[Any, Any], known: tuple[str, ...]) -> None:
    for key in table.keys() - set(known):
        raise ValueError(f"unknown key {shown(key)}; did you mean {nearest(str(key), known)!r}?")


def show_tables(tables: Iterable[Credential | RequestTable]) -> list[dict[str, object]]:
    return [{key: item for key, item in c._asdict().items() if item} for c in tables]


def show_size(number: int) -> str:
    for letter in "TGMK":
        if number % _BYTES[letter.lower()] == 0:
            return f"{number // _BYTES[letter.lower()]}{letter}"
    return str(number)


def image_user(value: object) -> str:
    """A number counts as its digits."""
    given = str(value) if type(value) is int else text(value)
    if not re.fullmatch(r"[^\s:]{1,256}(:[^\s:]{1,256})?", given):
        raise ValueError(f"{shown(value)} is not USER or USER:GROUP")
    return given
