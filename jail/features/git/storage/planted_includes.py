"""Included files that a jail may have written, or put a link in place of.

Such a file can have git read any of the user's INI files as settings, and a private repository gets
even sections that git does not know. So those pass only from a file that no jail could have chosen.
"""

import contextlib
import functools
import os

from jail.features.git.storage import hiding, settings
from jail.features.git.storage.layout import HOST
from jail.features.git.storage.running import GitError, parse_settings
from jail.features.git.storage.settings import Settings
from jail.features.git.storage.setup import Setup
from jail.plan import untrusted
from jail.plan.host import Host

_MOST_BYTES = 1 << 20


class PlantedIncludes:
    def __init__(self, given: Setup) -> None:
        self._setup, self._host = given, Host()
        self._parsed: dict[str, Settings] = {}

    def may_pass(self, setting: tuple[str, str], files: list[str]) -> bool:
        """`files` are the included ones that led to it, outermost first."""
        if not files or settings.is_known(setting[0]) or settings.is_include(setting[0]):
            return True
        resolved = [*map(self._host.resolve, files)]
        path = resolved[-1].path
        steps = [link for each in resolved for link, _ in each.links]
        steps += (each.path for each in resolved[:-1])
        if any(map(self._is_untrusted, steps)):
            return self._is_in_jail(path) and setting in self._own_settings(path)
        return not self._is_untrusted(path) or setting in self._own_settings(path)

    @functools.cached_property
    def _record(self) -> untrusted.Record:
        return untrusted.Record(self._host)

    def _is_untrusted(self, path: str) -> bool:
        return ".git" not in path.split("/") and self._record.tree_of(path) is not None

    def _is_in_jail(self, path: str) -> bool:
        given = self._setup
        return given.may_write(os.path.dirname(path)) and not hiding.is_hidden(given, path)

    def _own_settings(self, path: str) -> Settings:
        """Read with no link followed, since there may have been one when git read it."""
        if path not in self._parsed:
            content, self._parsed[path] = HOST.read(path, _MOST_BYTES) or b"", []
            with contextlib.suppress(GitError):
                self._parsed[path] = parse_settings(self._setup, content)
        return self._parsed[path]
