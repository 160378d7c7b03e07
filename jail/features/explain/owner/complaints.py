"""Reading error messages. They are hostile, so the work is bounded and touches nothing."""

import errno
import re
from collections.abc import Iterator
from typing import NamedTuple

_MOST_BYTES, _MOST_LINES, _LONGEST_LINE, _MOST_NAMES = 8192, 60, 600, 4
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")

_FILE_ERRORS = {
    errno.EROFS: re.compile(r"read-only file ?system|\bEROFS\b", re.I),
    errno.EBUSY: re.compile(r"resource busy|\bEBUSY\b", re.I),
    errno.EACCES: re.compile(r"permission denied|\bEACCES\b|AccessDenied", re.I),
    errno.ENOENT: re.compile(
        r"no such file|\bENOENT\b|NoSuchFile|(command )?not found|directory nonexistent"
        r"|does not exist|can(no|')t (open|find)",
        re.I,
    ),
}
_REMOVES = re.compile(r"\b(remove|unlink|rename|move|delete)\b", re.I)
_WRITES = re.compile(r"\b(create|touch|write|writing|mkdir|save|lock)\b", re.I)
_QUOTED = re.compile("(?<!\\w)['\"`\u2018]([^'\"`\u2019]+)['\"`\u2019]")
_WITH_A_SLASH = re.compile(r"[^\s'\"`:,;()<>\[\]\u2018\u2019]+")

# What resolvers and the kernel say. Package managers and bundlers "resolve" other things.
_NO_NETWORK = re.compile(
    r"(?i:(could not|couldn't|unable to) resolve (host|proxy)|failure in name resolution"
    r"|failure resolving|name or service not known|no such host|failed to lookup address"
    r"|network is unreachable)"
    r"|\b(ENETUNREACH|ENOTFOUND|EAI_AGAIN|UnknownHostException)\b|dial (tcp|udp): lookup "
)
_NOT_LISTENING = re.compile(r"connection refused|ECONNREFUSED|(failed to|couldn't) connect", re.I)
_NAME = r"(?P<host>[\w-]+(?:\.[\w-]+)+)"
_PORT = r"['\")]{0,2}(?::| port |, port[= ])(?P<port>\d{1,5})\b"
_HOSTS = (
    re.compile(
        r"\b(?:host(?:name| address)?|lookup|resolving|ENOTFOUND|EAI_AGAIN)"
        rf"\W{{1,3}}{_NAME}(?:{_PORT})?"
    ),
    re.compile(rf"(?:UnknownHostException: |https?://){_NAME}(?:{_PORT})?"),
    re.compile(rf"(?<![\w./-]){_NAME}{_PORT}"),
)
_LOOPBACK = re.compile(rf"(?:localhost|127\.0\.0\.1|::1)[|\]]?{_PORT}")


class FileComplaint(NamedTuple):
    action: str  # read, write or remove.
    errno: int
    names: list[str]  # What it may be about, the likeliest first.


class Address(NamedTuple):
    host: str | None  # None if the message names none.
    port: int | None  # None if it names none, and then it is the web's.


def last_lines(output: bytes) -> list[str]:
    """The last one first."""
    text = _ESCAPE_SEQUENCE.sub("", output[-_MOST_BYTES:].decode(errors="replace"))
    lines = dict.fromkeys(line[-_LONGEST_LINE:] for line in reversed(text.splitlines()))
    return list(lines)[:_MOST_LINES]


def about_a_file(line: str) -> FileComplaint | None:
    for code, pattern in _FILE_ERRORS.items():
        if symptom := pattern.search(line):
            names = [name for name in dict.fromkeys(_names(line, symptom.start())) if name]
            usable = [name for name in names if name.isprintable()]
            return FileComplaint(_action(line, code), code, usable[:_MOST_NAMES])
    return None


def _action(line: str, code: int) -> str:
    words = " ".join(word for word in line.split() if "/" not in word)
    if _REMOVES.search(words):
        return "remove"
    if code in (errno.EROFS, errno.EBUSY) or _WRITES.search(words):
        return "write"
    return "read"


def _names(line: str, symptom_at: int) -> Iterator[str]:
    yield from reversed(_QUOTED.findall(line))  # Of two, the second is the destination.
    subject = line[:symptom_at].rstrip(": (").rpartition(": ")[2]
    if subject.startswith(("/", ".")):
        yield subject  # With any spaces that it has.
    yield from (word for word in reversed(_WITH_A_SLASH.findall(line)) if "/" in word)
    if line[:symptom_at].endswith(": ") and not _QUOTED.search(subject):
        yield subject.rpartition(" ")[2]


def unreachable(line: str) -> Address | None:
    """What a program could not look up, or found no route to."""
    named = next(filter(None, (pattern.search(line) for pattern in _HOSTS)), None)
    # A name fails at its lookup, so one beside "connection refused" is something else: app.py:12.
    is_address = named is not None and named["host"].replace(".", "").isdigit()
    if _NO_NETWORK.search(line) or (is_address and _NOT_LISTENING.search(line)):
        usual_port = 22 if line.startswith("ssh:") else None
        if named:
            return Address(named["host"], int(named["port"]) if named["port"] else usual_port)
        return Address(None, usual_port)
    return None


def closed_port(line: str) -> int | None:
    """The loopback port on which a program found nobody listening."""
    named = _LOOPBACK.search(line) if _NOT_LISTENING.search(line) else None
    if _NO_NETWORK.search(line):  # Go names the name server that it tried.
        return None
    return int(named["port"]) if named else None
