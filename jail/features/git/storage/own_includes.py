"""The files that a repository's `config` or a worktree's `config.worktree` includes.

The host's git follows most includes for a private repository. But an `onbranch:` or a `gitdir:`
can hold for one commit and not for the next, so the jail's git must judge those. In the place of
each, the private file includes another that has the condition, and that only the owner can write.
"""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jail.features.git.storage import hiding, settings, wildcards
from jail.features.git.storage.planted_includes import PlantedIncludes
from jail.features.git.storage.running import Git, GitError
from jail.features.git.storage.settings import LISTING, Listed, Settings
from jail.features.git.storage.setup import Setup, name_for
from jail.protocol.spec import GIT_FILES

_PREFIX = f"{GIT_FILES}/included."
_JUDGED_IN_A_JAIL = ("includeif.onbranch:", "includeif.gitdir:", "includeif.gitdir/i:")
_MOST_CONDITIONS = 256  # Each costs a run of git.
_A_GROUP = ""  # In place of a key.
# The conditions of nested includes, outermost first, and the settings that hold under them.
Group = tuple[list[str], Settings]
NONE: dict[str, Any] = {"groups": [], "order": []}


class OwnIncludes:
    def __init__(self, given: Setup, git: Git, rows: list[Listed]) -> None:
        """`rows` are what `git` lists for one of those files."""
        self._setup, self._git, self._home = given, git, given.env.get("HOME", "/")
        self._files, self._rows = list[str](), list[tuple[list[str], Listed]]()
        self.keys: list[str] = []  # All, also those that no jail gets.
        self._conditions_left, self._planted = _MOST_CONDITIONS, PlantedIncludes(given)
        self._add(rows, [], [])

    def _add(self, rows: list[Listed], conditions: list[str], chain: list[str]) -> None:
        """`chain` has the included files that led to these rows."""
        open_files, is_skipping = list[str](), False
        for row in rows:
            if row.file in open_files:
                open_files, is_skipping = open_files[: open_files.index(row.file)], False
            elif is_skipping:  # The condition happens to hold on the host.
                continue
            open_files.append(row.file)
            files = [*chain, *open_files[1:]]
            passed = self._planted.in_place_of(row.setting, files)
            self._rows += ((conditions, row._replace(setting=each)) for each in passed)
            self.keys.append(row.setting[0])
            if settings.is_include(key := row.setting[0]):
                self._files.append(file := self._file_of(row))
                is_skipping = key.startswith(_JUDGED_IN_A_JAIL)
                is_a_loop = os.path.realpath(file) in map(os.path.realpath, files)
                if is_skipping and os.path.isfile(file) and not is_a_loop:
                    deeper = [*conditions, self._condition(row)]
                    self._add(self._listing(file), deeper, [*files, file])

    def _listing(self, file: str) -> list[Listed]:
        self._conditions_left -= 1
        if self._conditions_left < 0:
            raise GitError(f"its config has more than {_MOST_CONDITIONS} conditional includes")
        return settings.parse_listing(self._git.attempt(*LISTING, "--includes", "-f", file) or "")

    def _file_of(self, include: Listed) -> str:
        written = include.setting[1]
        path = self._home + written[1:] if written.startswith("~/") else os.path.expanduser(written)
        return os.path.join(os.path.dirname(include.file), path)

    def _condition(self, include: Listed) -> str:
        kind, _, pattern = wildcards.condition_of(include.setting[0]).partition(":")
        if kind != "onbranch" and pattern.startswith(("~/", "./")):
            start = os.path.dirname(os.path.realpath(include.file))
            start = os.path.realpath(self._home) if pattern[0] == "~" else start
            pattern = settings.literal(start) + pattern[1:]
        return f"{kind}:{pattern}"

    @property
    def files(self) -> list[str]:
        """With those that links lead to. Each may be missing."""
        return sorted({*self._files, *map(os.path.realpath, self._files)})

    @functools.cached_property
    def unconditional(self) -> Settings:
        rows = [row for conditions, row in self._rows if not conditions]
        return [row.setting for row in hiding.shown_settings(self._setup, rows)]

    def for_a_jail(self, after: Settings) -> dict[str, Any]:
        """The `groups` and their `order` among the other keys, to be stored."""
        groups, order = list[Group](), [key for key, _ in after]
        for conditions, run in itertools.groupby(self._rows, lambda each: each[0]):
            shown = hiding.shown_settings(self._setup, [row for _, row in run])
            own = settings.for_a_jail((row.setting for row in shown), are_local=True)
            if not conditions:
                order += (key for key, _ in own)
            elif own:
                filters = settings.required_filters([*self.unconditional, *own])
                drivers = {key.rpartition(".")[0] for key, _ in own}
                filters = [each for each in filters if each[0].rpartition(".")[0] in drivers]
                groups.append((conditions, [*own, *filters]))
                order.append(_A_GROUP)
        # One that only stands in for a filter must give way to a group's.
        first = [k for k, _ in settings.required_filters(self.unconditional) if "smudge" in k]
        return {"groups": groups, "order": [*first, *order]} if groups else NONE


def stored_groups(facts: Mapping[str, Any]) -> list[Group]:
    groups = facts.get("groups", ())
    return [(conditions, [(k, v) for k, v in passed]) for conditions, passed in groups]


def _file_for(config: str, group: int) -> str:
    return f"{_PREFIX}{name_for(config)}.{group}"


def with_includes(private: Settings, config: str, facts: Mapping[str, Any]) -> Settings:
    """In the order of the host's file at `config`, as the last value of a key wins."""
    rest, placed, numbers = list(private), Settings(), itertools.count()
    for key in facts.get("order", ()):
        if key == _A_GROUP:
            placed.append(("include.path", _file_for(config, next(numbers))))
        elif setting := next((each for each in rest if each[0] == key), None):
            rest.remove(setting)
            placed.append(setting)
    return placed + rest


def _is_ours(setting: tuple[str, str]) -> bool:
    return setting[0] == "include.path" and setting[1].startswith(_PREFIX)


def without_includes(private: Settings) -> Settings:
    return [setting for setting in private if not _is_ours(setting)]


def are_in_place(private: Settings, config: str, facts: Mapping[str, Any]) -> bool:
    """Only the keys that a group has count, since a needless rewrite could undo a command's."""
    wanted = with_includes(without_includes(private), config, facts)
    keys = {_A_GROUP, *(key for _, passed in stored_groups(facts) for key, _ in passed)}
    return all(
        [s for s in private if s[0] == key or _is_ours(s)]
        == [s for s in wanted if s[0] == key or _is_ours(s)]
        for key in keys
    )


def files_for(
    config: str, groups: Iterable[Group], in_jail: Callable[[str], Iterable[str]]
) -> dict[str, str]:
    """The texts of the jail's files, by path. Each comes after those that it includes."""
    git_dir = os.path.dirname(config)

    def wordings(condition: str) -> list[str]:
        kind, _, pattern = condition.partition(":")
        if kind == "onbranch":
            return [condition]
        rests = wildcards.rests_below(git_dir, pattern, ignores_case=kind.endswith("/i"))
        names = [settings.literal(name) for name in in_jail(git_dir)]
        return [f"{kind}:{name}{rest}" for rest in sorted(rests) for name in names]

    files = {}
    for number, (conditions, passed) in enumerate(groups):
        top = _file_for(config, number)
        for depth, condition in enumerate(reversed(conditions)):
            files[file := f"{top}.{depth}"] = settings.text(passed)
            passed = [(f"includeif.{each}.path", file) for each in wordings(condition)]
        files[top] = settings.text(passed)
    return files
