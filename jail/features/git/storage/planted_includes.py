"""Included files that a jail may have written, or put a link in place of.

Such a file can have the host's git read any of the user's INI files as settings. So a jail gets
what it leads to only from its own directory, or with a grant. Otherwise git stops.
"""

import contextlib
import functools
import os
import shlex
from collections.abc import Sequence

from jail.features.git.storage import hiding, refusing
from jail.features.git.storage.layout import HOST
from jail.features.git.storage.running import GitError, parse_settings
from jail.features.git.storage.setup import Setup
from jail.plan import untrusted
from jail.plan.host import Host
from jail.plan.rules import ancestors, within
from jail.policy import secret_names
from jail.text import printable

_MOST_BYTES = 1 << 20


def trust_marks(given: Setup, included: Sequence[str]) -> list[object]:
    """The grants and untrusted trees on which a refusal depends. A change calls for a new look."""
    return [given.granted, *map(untrusted.Record(Host()).tree_of, included)] if included else []


class PlantedIncludes:
    def __init__(self, given: Setup) -> None:
        self._setup, self._host = given, Host()
        self._parsed: dict[str, set[tuple[str, str]]] = {}

    def refusal_for(self, setting: tuple[str, str], files: list[str]) -> tuple[str, str] | None:
        """None if a jail may have it. `files` are the included ones that led to it."""
        resolved = [*map(self._host.resolve, files)]
        steps = (step for each in resolved for step in (*dict(each.links), each.path))
        first = next(filter(self._is_untrusted, steps), None)
        if first is None:
            return None
        path = resolved[-1].path
        if self._may_show(path, os.path.dirname(first)) and setting in self._own_settings(path):
            return None
        reason = printable(
            f"jail: {first} leads to git settings that are not in the jail, and a jail could have "
            f"written it; if it is as you want it, add --read {shlex.quote(path)}"
        )
        return refusing.refusing({"any": f"{reason}\n"})[0]

    @functools.cached_property
    def _record(self) -> untrusted.Record:
        return untrusted.Record(self._host)

    def _is_untrusted(self, path: str) -> bool:
        return ".git" not in path.split("/") and self._record.tree_of(path) is not None

    def _may_show(self, path: str, directory: str) -> bool:
        given = self._setup
        if path in given.granted:
            return True
        is_hidden = any(hiding.is_hidden(given, each) for each in (path, *ancestors(path)))
        if is_hidden or secret_names.of_path(path) or not self._is_untrusted(path):
            return False
        return within(path, directory) or given.may_write(os.path.dirname(path))

    def _own_settings(self, path: str) -> set[tuple[str, str]]:
        """Read with no link followed, since there may have been one when git read it."""
        if path not in self._parsed:
            content, self._parsed[path] = HOST.read(path, _MOST_BYTES) or b"", set()
            with contextlib.suppress(GitError):
                self._parsed[path] = set(parse_settings(self._setup, content))
        return self._parsed[path]
