"""The files that a repository's `config` or a worktree's `config.worktree` includes.

In the place of each, the private file includes one that only the owner can write. That has a copy
of the settings, under any `onbranch:` or `gitdir:`, which can hold for one commit and not the next.
A file in the work tree is not copied but included in turn, since `git switch` can change it.
"""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jail.features.git.storage import hiding, layout, settings, wildcards
from jail.features.git.storage.needed_files import FILES, HOOKS_PATH
from jail.features.git.storage.planted_includes import PlantedIncludes
from jail.features.git.storage.running import Git, GitError
from jail.features.git.storage.settings import LISTING, Listed, Settings
from jail.features.git.storage.setup import Setup, name_for
from jail.features.git.storage.sparse import shapes_checkout
from jail.plan.rules import within
from jail.protocol.spec import GIT_FILES

_PREFIX = f"{GIT_FILES}/included."
_JUDGED_IN_A_JAIL = ("includeif.onbranch:", "includeif.gitdir:", "includeif.gitdir/i:")
_MOST_CONDITIONS = 256  # Each costs a run of git.
_MOST_GROUPS = 1024
_A_GROUP = ""  # In place of a key.
_IN_TURN = "include.in-work-tree"  # A group's key for the host's path of such a file.
_OWN, _COPIED = "own", "copied"
# The conditions of nested includes, outermost first, and the settings that hold under them.
Group = tuple[list[str], Settings]
NONE: dict[str, Any] = {"groups": [], "order": []}


class _Row(NamedTuple):
    conditions: list[str]
    source: str  # `_OWN`, `_COPIED`, or the file in the work tree through which the jail reads it.
    listed: Listed


class OwnIncludes:
    def __init__(self, given: Setup, git: Git, rows: list[Listed]) -> None:
        """`rows` are what `git` lists for one of those files."""
        self._setup, self._git, self._home = given, git, given.env.get("HOME", "/")
        self._files, self._rows = list[str](), list[_Row]()
        self._in_work_tree: dict[str, str] = {}  # By the name that git lists.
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
            self._add_setting(row, conditions, files := [*chain, *open_files[1:]])
            if settings.is_include(key := row.setting[0]):
                is_skipping = key.startswith(_JUDGED_IN_A_JAIL)
                deeper = [*conditions, self._condition(row)] if is_skipping else conditions
                self._files.append(file := self._file_of(row))
                if is_skipping or key == "include.path":
                    self._add_if_in_work_tree(file, row, deeper, files)
                is_a_loop = os.path.realpath(file) in map(os.path.realpath, files)
                if is_skipping and os.path.isfile(file) and not is_a_loop:
                    self._add(self._listing(file), deeper, [*files, file])

    def _add_setting(self, row: Listed, conditions: list[str], files: list[str]) -> None:
        self.keys.append(key := row.setting[0])
        source = next(filter(None, map(self._in_work_tree.get, files)), _COPIED if files else _OWN)
        if refusal := self._planted.refusal_for(row.setting, files):
            source, row = _COPIED, row._replace(setting=refusal)
        elif shapes_checkout(key) and not conditions:  # jail must know these.
            source = _OWN
        self._rows.append(_Row(conditions, source, row))

    def _add_if_in_work_tree(
        self, file: str, include: Listed, conditions: list[str], files: list[str]
    ) -> None:
        given, directory = self._setup, os.path.realpath(os.path.dirname(file))
        path = os.path.join(directory, os.path.basename(file))
        common = layout.common_dir_of(self._git.env["GIT_DIR"])
        if ".git" in path.split("/") or within(path, common) or not given.may_write(directory):
            return
        is_shown = hiding.shown_settings(given, [include._replace(file=path)])
        is_read_already = any(each in self._in_work_tree for each in files)
        if is_shown and not (is_read_already or hiding.is_hidden(given, path)):
            self._in_work_tree[file] = path
            self._rows.append(_Row(conditions, path, include._replace(setting=(_IN_TURN, path))))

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

    def _shown(self, rows: Iterable[_Row]) -> Settings:
        return [each.setting for each in hiding.shown_settings(self._setup, [r[2] for r in rows])]

    @property
    def own(self) -> Settings:
        """Those of the file itself."""
        return self._shown(row for row in self._rows if row.source == _OWN)

    def for_a_jail(self, after: Settings) -> dict[str, Any]:
        """The `groups` and their `order` among the other keys, to be stored."""
        groups, always = list[Group](), self._shown(r for r in self._rows if not r.conditions)
        # One that only stands in for a filter must give way to a group's.
        order = [key for key, _ in settings.required_filters(self.own) if "smudge" in key]
        order += (key for key, _ in after)
        for (conditions, source), run in itertools.groupby(self._rows, lambda row: row[:2]):
            passed = settings.for_a_jail(shown := self._shown(run), are_local=True)
            if source == _OWN:
                order += (key for key, _ in passed)
                continue
            if len(groups) == _MOST_GROUPS:
                raise GitError(f"its config includes more than {_MOST_GROUPS} files")
            drivers = {key.rpartition(".")[0] for key, _ in passed}
            filters = settings.required_filters([*always, *passed])
            if source != _COPIED:  # `needed_files` must still know of the files that it names.
                passed = [each for each in passed if each[0] in (*FILES, HOOKS_PATH)]
                passed += (each for each in shown if each == (_IN_TURN, source))
            passed += (each for each in filters if each[0].rpartition(".")[0] in drivers)
            if passed:
                groups.append((conditions, passed))
                order.append(_A_GROUP)
        return {"groups": groups, "order": order} if groups else NONE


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

    def with_jails_paths(passed: Settings) -> Iterator[tuple[str, str]]:
        for key, value in passed:
            if key != _IN_TURN:
                yield key, value
            elif directory := next(iter(in_jail(os.path.dirname(value))), None):
                yield "include.path", f"{directory}/{os.path.basename(value)}"

    files = {}
    for number, (conditions, passed) in enumerate(groups):
        top, passed = _file_for(config, number), [*with_jails_paths(passed)]
        for depth, condition in enumerate(reversed(conditions)):
            files[file := f"{top}.{depth}"] = settings.text(passed)
            passed = [(f"includeif.{each}.path", file) for each in wordings(condition)]
        files[top] = settings.text(passed)
    return files
