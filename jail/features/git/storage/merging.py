"""Telling who has changed what, from what each side had when they last met."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from jail.features.git.storage.setup import name_for
from jail.plan.file_marks import is_settled

Key = TypeVar("Key")
Value = TypeVar("Value")


class Ways(NamedTuple):
    """A stage only takes in while it is open, and only gives out when it is applied."""

    inward: bool = True
    outward: bool = True


class Merge(Generic[Key, Value]):
    """A value of None is a deletion. Each side has its own past, so they can agree to differ."""

    def __init__(
        self,
        host_then: Mapping[Key, Value],
        host: Mapping[Key, Value],
        jail_then: Mapping[Key, Value],
        jail: Mapping[Key, Value],
        ways: Ways,
    ) -> None:
        self.host, self.jail = host, jail
        # The past for the next time.
        self.host_next, self.jail_next = dict(host), dict(jail)
        self._then = host_then, jail_then
        self.outward: dict[Key, Value | None] = {}
        self.inward: dict[Key, Value | None] = {}
        self.clashes: list[Key] = []
        self.waiting: list[Key] = []  # The jail's changes that `ways` holds back.
        for key in dict.fromkeys([*host, *jail]):
            if host.get(key) != jail.get(key):
                self._sort(
                    key,
                    host.get(key) != host_then.get(key),
                    jail.get(key) != jail_then.get(key),
                    ways,
                )

    def _sort(self, key: Key, by_host: bool, by_jail: bool, ways: Ways) -> None:
        if by_jail and not ways.outward:
            self.waiting.append(key)
            self.postpone(key)
        elif by_jail and by_host:
            self.clashes.append(key)
        elif by_jail:
            self.outward[key] = self.jail.get(key)
        elif by_host and ways.inward:
            self.inward[key] = self.host.get(key)
        elif by_host:
            self.postpone(key)

    def postpone(self, key: Key) -> None:
        """It comes up again the next time."""
        for past, then in zip((self.host_next, self.jail_next), self._then, strict=True):
            _put(past, key, then.get(key))

    def note_sent(self, key: Key, value: Value | None) -> None:
        _put(self.host_next, key, value)

    def note_received(self, key: Key, value: Value | None) -> None:
        _put(self.jail_next, key, value)


def _put(values: dict[Key, Value], key: Key, value: Value | None) -> None:
    if value is None:
        values.pop(key, None)
    else:
        values[key] = value


def mark(paths: Iterable[str], *also: Any) -> str:
    """It differs once one of these files, or a name in one of these directories, has changed."""
    facts: list[Any] = list(also)
    for path in paths:
        try:
            found = os.lstat(path)
        except OSError:
            continue
        facts.append((path, found.st_ino, found.st_ctime_ns, found.st_size))
        if not is_settled(found.st_ctime_ns):
            return os.urandom(8).hex()
    return name_for(facts)
