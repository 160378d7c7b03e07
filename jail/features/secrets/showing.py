"""What a jail reads in place of a secret file. Pure."""

import re
import shlex
from collections.abc import Collection, Iterator

from jail.policy.secret_names import Kind
from jail.protocol.spec import COVER_NOTE
from jail.text import printable

MOST_BYTES = 1 << 16  # Of a larger file, nothing is shown.
_LOGIN = r"(?<=://)[^/\s]*@"
# In one case only, so that the last line of a key in base64 is not taken for a name.
_VARIABLE = r"\s*(export\s+)?([A-Z_][A-Z0-9_.]{0,80}|[a-z_][a-z0-9_.]{0,80})\s*="
_NPM_KEY = r"\s*((//[\w/:.@-]{1,200}:)?(_authToken|[a-z_@:.-]{1,80})(\[\])?)\s*=\s*"
_NPM_PLAIN = r"true|false|\d{1,5}|\$\{\w+\}|[~^]"
_NPM_REGISTRY = r"\s*(@[\w.-]+:)?registry\s*=\s*https?://"
_NPM_LOGINS = ("_auth", "_authToken", "_password")


def lines_of(content: str) -> list[str]:
    return [line.removesuffix("\r") for line in content.removeprefix("\ufeff").split("\n")]


def shown(kind: Kind, content: str, known: Collection[str], path: str) -> str | None:
    """None if the file has no line to hide. `known` are the lines that are no secret."""
    lines = lines_of(content)
    public = list((_of_dotenv if kind == "dotenv" else _of_other)(lines, known, kind))
    if public == lines:
        return None
    option = printable(shlex.quote(path))
    return "\n".join([f"{COVER_NOTE} --read {option}", *filter(None, public), ""])


def _of_dotenv(lines: list[str], known: Collection[str], _: Kind) -> Iterator[str]:
    quote = ""  # While a hidden value goes on over several lines.
    for line in lines:
        name = re.match(_VARIABLE, line)
        if quote:
            quote = "" if quote in line else quote
        elif line in known or not line.strip():
            yield line
        elif name:
            value = line[name.end() :].strip()
            quote = value[0] if value[:1] in ('"', "'", "`") and value[0] not in value[1:] else ""
            yield name[0] if value else line


def _of_other(lines: list[str], known: Collection[str], kind: Kind) -> Iterator[str]:
    for line in lines:
        key = re.match(_NPM_KEY, line) if kind == "npmrc" else None
        if line in known or not line.strip():
            yield line
        elif key and re.match(_NPM_REGISTRY, line):  # Or npm would ask the public one.
            yield re.sub(_LOGIN, "", line)
        elif key:
            value = line[key.end() :].strip()
            is_plain = re.fullmatch(_NPM_PLAIN, value) and (
                value[0] == "$" or not key[1].endswith(_NPM_LOGINS)
            )
            yield line if is_plain else f"# {key[1]}="
