"""The names that jail gives to what a command may have made, so that no program obeys it.

Such a directory may be the user's, so `hide` treats `NAME.held-by-jail` as it did `NAME`. The same
goes for `NAME/NAME.held-by-jail`, where the user's `mv` puts it if `NAME` exists again.
"""

import itertools
from collections.abc import Iterable

SUFFIX = ".held-by-jail"  # A number or a time may follow it.
WHY_HIDDEN = "it was hidden before jail renamed it"


def former_name(name: str) -> str:
    return name.partition(SUFFIX)[0]


class UnderAnyName:
    """Trees, to be known again after those renames. It errs towards yes: `a/a` passes for `a`."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._keys = set(map(_key, paths))

    def __contains__(self, path: str) -> bool:
        key = _key(path)
        return any(key[:depth] in self._keys for depth in range(1, len(key) + 1))


def _key(path: str) -> tuple[str, ...]:
    return tuple(name for name, _ in itertools.groupby(map(former_name, path.split("/"))))
