"""The user's entries in `HEAD`'s reflog, by which `git switch -` and `HEAD@{1}` work in a jail.

A private reflog begins as a copy of the host's. It then keeps the commands' own entries, and gets
the user's in place of those that an exchange of refs leaves. It gets no login, though `git pull`
records its arguments there.
"""

import contextlib
import os
import re

from jail.features.git.storage.layout import Place
from jail.features.git.storage.setup import name_for
from jail.linux.tree import Tree
from jail.policy.git_logins import without_login

_FILE, _MOST_BYTES, _MOST_ENTRIES = "logs/HEAD", 1 << 26, 10_000
Position = str  # The time of the entry before it, and a digest that outlasts a `git gc`.


def _entries(side: Tree) -> list[str]:
    return os.fsdecode(side.read(_FILE, _MOST_BYTES) or b"").split("\n")[:-1]


def _write(place: Place, entries: list[str]) -> None:
    with contextlib.suppress(OSError):  # A command may have put anything there.
        place.private.write(_FILE, os.fsencode("".join(f"{entry}\n" for entry in entries)))


def _time(entry: str) -> int:
    found = re.search(r"> (\d{1,18}) [+-]\d+$", entry.partition("\t")[0])
    return int(found[1]) if found else 0


def _position(entries: list[str], count: int) -> Position:
    """Two entries in the same second can be alike, so it takes in a few."""
    last = entries[max(count - 4, 0) : count]
    return f"{_time(last[-1]) if last else 0} " + name_for(without_login("\n".join(last)))


def hosts_end(place: Place) -> Position:
    return _position(entries := _entries(place.host), len(entries))


def begin(place: Place) -> Position:
    if (entries := _entries(place.host)) and not place.private.stat(_FILE):
        _write(place, [*map(without_login, entries)])
    return _position(entries, len(entries))


class UsersEntries:
    """Those since the last exchange. Make it before this one changes a ref."""

    def __init__(self, place: Place, last: Position | None) -> None:
        self._place, hosts = place, _entries(place.host)[-_MOST_ENTRIES:]
        self.end = _position(hosts, len(hosts))
        counts = range(len(hosts), 0, -1)
        known = next((n for n in counts if last is None or _position(hosts, n) == last), None)
        if last and known is None:  # The user has deleted one of those entries.
            since, had = int(last.partition(" ")[0]), set(_entries(place.private))
            hosts = [e for e in hosts if _time(e) >= since and without_login(e) not in had]
        self.new = [*map(without_login, hosts[known:])]
        self._own_count = len(_entries(place.private)) if counts else None

    def bring_in(self, *, in_place_of: tuple[str, ...]) -> None:
        """`in_place_of` has the starts of the messages that the exchange has left."""
        if self._own_count is None or not (self.new or in_place_of):
            return
        count, before = self._own_count, _entries(self._place.private)
        later = (e for e in before[count:] if not e.partition("\t")[2].startswith(in_place_of))
        if (after := [*before[:count], *later, *self.new]) != before:
            _write(self._place, after)
