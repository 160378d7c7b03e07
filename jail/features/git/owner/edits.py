"""Which edits of a repository's config a jail may make. Pure; the keys follow git-config(1).

None may make the host's git run a program, or push to a place that the user did not choose.
"""

import collections
import enum
import re
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

from jail.features.git.plan.settings import generic

Setting = tuple[str, str]  # A key, and one of its values.

_BOOLEAN = r"(?i:true|false|yes|no|on|off|0|1)"
_NAME = r"\w[\w.-]*"
_HOST = r"[A-Za-z0-9][A-Za-z0-9.-]*"
# No path, whose hooks a push would run; no remote helper; no password; nothing like an option.
_URL = (
    rf"(https?://{_HOST}(:\d+)?/|ssh://({_NAME}@)?{_HOST}(:\d+)?/|{_NAME}@{_HOST}:/?)"
    r"[\w~][\w~./+-]*"
)
_REBASE = rf"{_BOOLEAN}|merges"
_INERT = {
    "user.name": r".*",
    "user.email": r".*",
    "branch.*.merge": r"refs/[^\s:]+",
    "branch.*.rebase": _REBASE,
    "pull.rebase": _REBASE,
    "pull.ff": rf"{_BOOLEAN}|only",
    "push.autosetupremote": _BOOLEAN,
    "rebase.autosquash": _BOOLEAN,
    "rebase.autostash": _BOOLEAN,
    "rerere.enabled": _BOOLEAN,
    "merge.conflictstyle": r"merge|diff3|zdiff3",
    "core.autocrlf": rf"{_BOOLEAN}|input",
    "core.filemode": _BOOLEAN,
    "core.quotepath": _BOOLEAN,
    "color.ui": rf"{_BOOLEAN}|auto|always|never",
}
_NAME_A_REMOTE = ("branch.*.remote", "branch.*.pushremote", "remote.pushdefault")
# No part of such a line reads as a section or as another setting.
_PLAIN_LINE = r'\[\w+( "[^][="\\\x00-\x1f]+")?\]|\t\w+ = [^][=\\\x00-\x1f]*|'


class Author(enum.Enum):
    """Who gave a remote its URL."""

    USER = enum.auto()
    EARLIER_JAIL = enum.auto()
    THIS_JAIL = enum.auto()


class Refused(Exception):
    """Says which key, and why."""


class Edit(NamedTuple):
    keys: list[str]  # Those that changed.
    new_remotes: list[Setting]  # Each URL that was added, with its key.


def check_lines(old: str, new: str) -> None:
    """The file is rewritten in place, so a reader can get a piece of a new line on its own."""
    for line in set(new.split("\n")) - set(old.split("\n")):
        if not re.fullmatch(_PLAIN_LINE, line):
            raise Refused("a new line has a comment, or one of = [ ] \\ in a name or value")


def judge(
    old: Sequence[Setting],
    new: Sequence[Setting],
    elsewhere: Sequence[Setting],
    author: Callable[[Setting], Author],
) -> Edit:
    """`elsewhere` has the settings of the other files that git reads. Raises Refused."""
    before, after = collections.Counter(old), collections.Counter(new)
    added, removed = list(after - before), list(before - after)
    remotes = _Remotes([*old, *elsewhere], new, author)
    moved = {(generic(key), value) for key, value in removed if _is_of_branch(key)}
    for key, value in added:
        if (generic(key), value) not in moved:  # Else a branch was renamed.
            _check(key, value, remotes)
    for key, value in removed:
        if not _is_of_branch(key) and key not in _INERT:
            _check(key, value, remotes)
    # Of two values the later one counts, so a change of order is a change too.
    changed = {key for key, _ in added + removed}
    if _order(old, after, changed) != _order(new, before, changed):
        raise Refused("the order of its settings changed")
    urls = [entry for entry in added if generic(entry[0]) == "remote.*.url"]
    return Edit(sorted(changed), urls)


def _order(
    entries: Sequence[Setting], others: Container[Setting], changed: set[str]
) -> list[Setting]:
    """The entries that both files have, and whose place could matter."""
    shared = (entry for entry in entries if entry in others)
    return [(key, value) for key, value in shared if key not in changed or not _may_move(key)]


def _may_move(key: str) -> bool:
    return generic(key) in (*_INERT, "branch.*.remote", "remote.*.fetch")


def _is_of_branch(key: str) -> bool:
    return generic(key).startswith("branch.*.")


def _subsection(key: str) -> str:
    return key.partition(".")[2].rpartition(".")[0]


def _shown(key: str) -> str:
    """A subsection can be a URL with a password."""
    return (generic(key) if ":" in key else key)[:200]


def _urls(entries: Sequence[Setting]) -> Iterator[Setting]:
    return (e for e in entries if generic(e[0]) in ("remote.*.url", "remote.*.pushurl"))


class _Remotes:
    def __init__(
        self, known: Sequence[Setting], new: Sequence[Setting], author: Callable[[Setting], Author]
    ) -> None:
        authors = {(_subsection(entry[0]), author(entry)) for entry in _urls(known)}
        self._in_use = {value for key, value in known if generic(key) in _NAME_A_REMOTE}
        self._users = {name for name, who in authors if who == Author.USER}
        self._users |= {url for url in self._in_use if ":" in url or "/" in url}
        # The user may have come to rely on what an earlier jail added.
        self._settled = self._users | {name for name, who in authors if who != Author.THIS_JAIL}
        self._defined = {_subsection(key) for key, _ in _urls(new)}

    def may_track(self, name: str) -> bool:
        if name == "." or name in self._users | self._in_use:
            return True
        if not self._settled:  # There is no push to divert.
            return name in self._defined
        return name == "origin" and name in self._settled

    def may_define(self, name: str) -> bool:
        """Git pushes to `origin` when no setting names a remote."""
        return not self._settled or name not in {"origin", *self._settled, *self._in_use}


def _check(key: str, value: str, remotes: _Remotes) -> None:
    kind, name = generic(key), _subsection(key)
    if kind == "branch.*.remote":
        if not remotes.may_track(value):
            raise Refused(f"{_shown(key)} would send your pushes to a remote that you did not add")
        return
    if kind == "remote.*.url":
        if not remotes.may_define(name):
            raise Refused(f"{_shown(key)} decides where your pushes go")
        if not re.fullmatch(_NAME, name) or not re.fullmatch(_URL, value, re.ASCII):
            raise Refused(f"{_shown(key)} may only be a plain http, https or ssh URL")
        return
    pattern = _INERT.get(kind)
    if kind == "remote.*.fetch" and re.fullmatch(_NAME, name):
        pattern = rf"\+?refs/heads/([\w./*-]+):refs/remotes/{re.escape(name)}/\1"
    if pattern is None:
        raise Refused(f"{_shown(key)} is not among the settings known to be harmless")
    if not re.fullmatch(pattern, value):
        raise Refused(f"{_shown(key)} may not have that value")
