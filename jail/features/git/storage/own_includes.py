"""The files that a repository's `config` or a worktree's `config.worktree` includes.

In the place of each, the private file includes one that only the owner can write. That has a copy
of the settings, under any `onbranch:` or `gitdir:`, which can hold for one commit and not the next.
A file in the work tree is not copied but included directly, since `git switch` can bring it, and a
stage can change it. That is unless it leads on to others, which the jail may not have.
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
_DIRECT_INCLUDE = "include.in-work-tree"  # In a group, with the host's path of that file.
# The conditions of nested includes, outermost first, and the settings that hold under them.
Group = tuple[list[str], Settings]
NONE: dict[str, Any] = {"groups": [], "order": [], "named": [], "direct_keys": []}


class _Row(NamedTuple):
    conditions: list[str]
    is_own: bool  # It goes into the private file itself.
    in_work_tree: str | None  # The file from which the jail's git reads it directly.
    listed: Listed


class OwnIncludes:
    def __init__(self, given: Setup, git: Git, rows: list[Listed]) -> None:
        """`rows` are what `git` lists for one of those files."""
        self._setup, self._git, self._home = given, git, given.env.get("HOME", "/")
        self._files, self._rows = list[str](), list[_Row]()
        self._in_work_tree: dict[str, str] = {}  # By the name that git lists.
        self.unfiltered: Settings = []  # Also those that no jail gets.
        self._conditions_left, self._planted = _MOST_CONDITIONS, PlantedIncludes(given)
        self._add(rows, [], [])

    def _add(self, rows: list[Listed], conditions: list[str], chain: list[str]) -> None:
        """`chain` has the included files that led to these rows."""
        open_files, is_skipping, including = list[str](), False, _including(rows)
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
                is_a_loop = os.path.realpath(file) in map(os.path.realpath, files)
                is_listed = is_skipping and os.path.isfile(file) and not is_a_loop
                below = self._listing(file) if is_listed else []
                leads_on = file in including or _including(below) or os.path.islink(file)
                if (is_skipping or key == "include.path") and not leads_on:
                    self._add_if_in_work_tree(row._replace(file=file), deeper)
                self._add(below, deeper, [*files, file])

    def _add_setting(self, row: Listed, conditions: list[str], files: list[str]) -> None:
        self.unfiltered.append(row.setting)
        if refusal := self._planted.refusal_for(row.setting, files):
            self._rows.append(_Row(conditions, False, None, row._replace(setting=refusal)))
        elif not files or (shapes_checkout(row.setting[0]) and not conditions):
            self._rows.append(_Row(conditions, True, None, row))
        else:
            self._rows.append(_Row(conditions, False, self._in_work_tree.get(row.file), row))

    def _add_if_in_work_tree(self, included: Listed, conditions: list[str]) -> None:
        given, directory = self._setup, os.path.realpath(os.path.dirname(included.file))
        path = os.path.join(directory, os.path.basename(included.file))
        common = layout.common_dir_of(self._git.env["GIT_DIR"])
        if ".git" in path.split("/") or within(path, common) or not given.may_write(directory):
            return
        if hiding.shown_settings(given, [included]) and not hiding.is_hidden(given, path):
            self._in_work_tree[included.file] = path
            self._rows.append(_Row(conditions, False, path, included))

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

    def _for_a_jail(self, rows: Iterable[_Row]) -> Settings:
        shown = hiding.shown_settings(self._setup, [row.listed for row in rows])
        return settings.for_a_jail((each.setting for each in shown), are_local=True)

    @property
    def own(self) -> Settings:
        """Those of the file itself, and any by which jail must know the checkout's shape."""
        rows = [row.listed for row in self._rows if row.is_own]
        return [each.setting for each in hiding.shown_settings(self._setup, rows)]

    def to_store(self, after: Settings) -> dict[str, Any]:
        """The `groups`, their `order` among the other keys, and the files that are `named`."""
        always = self._for_a_jail(row for row in self._rows if not row.conditions)
        groups, named = list[Group](), [_naming_files(always)]
        order = [key for key, _ in (*_default_smudges(settings.required_filters(self.own)), *after)]
        for (conditions, is_own, direct), run in itertools.groupby(self._rows, lambda r: r[:3]):
            passed = self._for_a_jail(run)
            if is_own:
                order += (key for key, _ in passed)
            elif passed or direct:
                named += [_naming_files(passed)] if conditions else []
                groups.append((conditions, _as_a_group(passed, direct, always)))
                order.append(_A_GROUP)
            if len(groups) > _MOST_GROUPS:
                raise GitError(f"its config includes more than {_MOST_GROUPS} files")
        read_directly = self._for_a_jail(row for row in self._rows if row.in_work_tree)
        facts = {"groups": groups, "order": order, "named": named}
        return facts | {"direct_keys": sorted(dict(read_directly))} if groups else NONE


def _including(rows: list[Listed]) -> set[str]:
    return {row.file for row in rows if settings.is_include(row.setting[0])}


def _naming_files(passed: Settings) -> dict[str, str]:
    return {key: value for key, value in passed if key in (*FILES, HOOKS_PATH)}


def _default_smudges(filters: Settings) -> Settings:
    """Those that `required_filters` has added. They come first, so that a real one wins."""
    return [each for each in filters if each[0].endswith(".smudge")]


def _as_a_group(passed: Settings, in_work_tree: str | None, always: Settings) -> Settings:
    drivers = {key.rpartition(".")[0] for key, _ in passed}
    required = settings.required_filters([*always, *passed])
    filters = [each for each in required if each[0].rpartition(".")[0] in drivers]
    first, middle = (
        _default_smudges(filters),
        [(_DIRECT_INCLUDE, in_work_tree)] if in_work_tree else passed,
    )
    return [*first, *middle, *(each for each in filters if each not in first)]


def named_files(facts: Mapping[str, Any]) -> list[dict[str, str]]:
    """The settings for `needed_files`: first those that always hold, then each condition's."""
    return facts.get("named") or [{}]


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
    keys = {key for _, passed in stored_groups(facts) for key, _ in passed}
    keys.update(facts.get("direct_keys", ()))
    keys.add(_A_GROUP)  # It matches no setting, so that the includes are also compared alone.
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
            if key != _DIRECT_INCLUDE:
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
