"""Which rule decides an HTTP request. Pure.

Servers read one request in different ways, so it must pass in every reading. Where jail cannot
list the readings, as with a dot segment, the request stands for one to any path.
"""

import fnmatch
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple
from urllib.parse import unquote, unquote_plus

from jail.policy.hosts import Destination, Pattern
from jail.policy.profile import Profile, RequestTable

Outcome = Literal["allow", "ask", "deny"]
Path = tuple[str, ...] | None  # Its names. None is any path.
_MOST_METHODS = 8
_WORST_FIRST = ("deny", "ask", "allow")
WEBSOCKET = "WEBSOCKET"  # Not GET, as it carries anything both ways.
PUSH = "POST /**/git-receive-pack"
DOWNLOADS = (
    "GET /**",
    "POST /**/git-upload-pack",
    "POST /**/info/lfs/objects/batch",
    "POST /**/info/lfs/locks/verify",
    "POST /**/-/npm/v1/security/**",
)
_NAMES_A_METHOD = re.compile(r"(?!access.control).*method")
_NAMES_A_PATH = re.compile(r"(original|rewrite|forwarded|override).*(ur[il]|path|prefix)")
_METHOD_IN_QUERY = re.compile(r"(?i)(?:^|[&;]) *[_.]method(?:\[[^=]*)?=([^&;]*)")
# Some server takes each of these for a separator or an end, or decodes it once more.
_AMBIGUOUS = re.compile(r"[\\;?#\x00-\x1f\x7f\ufffd]|%([0-9a-fA-F]{2}|u)|//|/ *\.[. ]*(/|$)")


class Ruling(NamedTuple):
    outcome: Outcome
    rule: str


class Table(NamedTuple):
    """All the rules for one server."""

    origin: str
    allow: Sequence[str] = ()
    ask: Sequence[str] = ()
    deny: Sequence[str] = ()
    unlisted: Outcome = "deny"

    def decide(self, methods: Iterable[str], paths: Sequence[Path]) -> Ruling:
        """`paths` are from `readings`."""
        rulings = (self._decide(m, path, n) for m in methods for n, path in enumerate(paths))
        return min(rulings, key=lambda ruling: _WORST_FIRST.index(ruling.outcome))

    def _decide(self, method: str, path: Path, reading: int) -> Ruling:
        """A rule lets a request through if it surely matches, and holds it back if it may."""
        unsure = "" if path else ", and servers read such a path in different ways"
        if denying := next((r for r in self.deny if _may_match(r, method, path)), None):
            return Ruling("deny", f'{self.origin} denies "{denying}"{unsure}')
        rules = (*self.allow, *self.ask)
        listed = next((r for r in rules if _matches(r, method, path, reading)), None)
        if listed is None:
            return Ruling(
                self.unlisted, f"{self.origin} does not allow {method[:20]} there{unsure}"
            )
        if asking := next((r for r in self.ask if _may_match(r, method, path)), None):
            return Ruling("ask", f'{self.origin} asks about "{asking}"{unsure}')
        return Ruling("allow", f'{self.origin} allows "{listed}"')


_DOWNLOADS_ONLY = Table('your answer "downloads only"', DOWNLOADS, unlisted="ask")
_GIT_HOST = Table("network.ask_before_push", DOWNLOADS, unlisted="ask")
_CREDENTIALS_HOST = Table("network.ask_before_push", ("* /**",), (PUSH,))


class RequestRules:
    """`git_hosts` are those of the workspace's remotes. A token's API there can write commits."""

    def __init__(self, profile: Profile, git_hosts: Iterable[str] = ()) -> None:
        self._tables = [(_patterns(table.hosts), table) for table in profile.requests]
        asked = profile.credentials if profile.ask_before_push else ()
        self._with_credentials = [each for c in asked for each in _patterns(c.hosts)]
        self._git_hosts = set(git_hosts)
        self.downloads_only: set[Destination] = set()

    def table_for(self, destination: Destination) -> Table | None:
        """None if every request may pass. The profile's own tables replace the others."""
        if own := self._own(destination):
            return Table(
                "network.requests",
                [rule for table in own for rule in table.allow],
                [rule for table in own for rule in table.ask],
                [rule for table in own for rule in table.deny],
            )
        if destination in self.downloads_only:
            return _DOWNLOADS_ONLY
        if any(pattern.matches(destination) for pattern in self._with_credentials):
            return _GIT_HOST if destination.host in self._git_hosts else _CREDENTIALS_HOST
        return None

    def _own(self, destination: Destination) -> list[RequestTable]:
        return [
            table
            for patterns, table in self._tables
            if any(pattern.matches(destination, denying=True) for pattern in patterns)
        ]

    def ruled_hosts(self, port: int) -> set[str]:
        """The single hosts for which the profile has rules on this port."""
        hosts = (p.host for patterns, _ in self._tables for p in patterns if p.host[0] != "*")
        return {host for host in hosts if self._own(Destination(host, port))}


def _patterns(hosts: Iterable[str]) -> list[Pattern]:
    return list(map(Pattern.parse, hosts))


def readings(
    method: str, target: str, headers: Sequence[tuple[str, str]]
) -> tuple[list[str], list[Path]]:
    """Every method and path that a server could take a request for. Names are in lower case."""
    path, _, query = target.partition("?")
    is_websocket = any(name == "upgrade" and "websocket" in v.lower() for name, v in headers)
    methods = [WEBSOCKET] if is_websocket else []
    if not (is_websocket and method == "GET"):
        methods.append(method)
    for name, value in headers:
        methods += value.split(",") if _NAMES_A_METHOD.match(name) else ()
    methods += _METHOD_IN_QUERY.findall(unquote_plus(query))
    is_moved = any(_NAMES_A_PATH.search(name) for name, _ in headers)
    if len(methods) > _MOST_METHODS:
        raise ValueError(f"the request names over {_MOST_METHODS} methods")
    return [each.strip().upper() for each in methods], [None] if is_moved else _paths(path)


def _paths(path: str) -> list[Path]:
    """An encoded slash is a separator to some servers, and a part of a name to others."""
    decoded = unquote(path)
    if not path.startswith("/") or _AMBIGUOUS.search(unicodedata.normalize("NFKC", decoded)):
        return [None]
    return [*_split(path)]


def _split(path: str) -> list[tuple[str, ...]]:
    return [tuple(unquote(path).split("/")[1:]), tuple(map(unquote, path.split("/")[1:]))]


def _is_method(wanted: str, method: str) -> bool:
    return wanted in ("*", method) or (wanted, method) == ("GET", "HEAD")


def _matches(rule: str, method: str, path: Path, reading: int) -> bool:
    wanted, _, pattern = rule.partition(" ")
    is_path = pattern == "/**" if path is None else _fits(_split(pattern)[reading], path)
    return _is_method(wanted, method) and is_path


def _may_match(rule: str, method: str, path: Path) -> bool:
    """Many servers ignore case, a slash at the end, and dots or spaces at the end of a name."""
    wanted, _, pattern = rule.partition(" ")
    if not (_is_method(wanted, method) or (wanted, method) == ("GET", WEBSOCKET)):
        return False
    return path is None or _fits(_loosely(unquote(pattern)), _loosely("/".join(path)))


def _loosely(path: str) -> list[str]:
    folded = unicodedata.normalize("NFKC", path).upper().casefold()
    return [name.rstrip(". ") for name in folded.split("/") if name]


def _fits(pattern: Sequence[str], names: Sequence[str]) -> bool:
    """`*` is a name or any part of one, and `**` any number of names."""
    taken = [0]  # How many names the pattern so far can stand for.
    for part in pattern:
        if part == "**":
            taken = list(range(taken[0], len(names) + 1))
        else:
            glob = "?*" if part == "*" else part.replace("[", "[[]").replace("?", "[?]")
            taken = [n + 1 for n in taken if n < len(names) and fnmatch.fnmatchcase(names[n], glob)]
        if not taken:
            return False
    return taken[-1] == len(names)
