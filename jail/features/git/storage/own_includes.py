"""The files that a repository's `config` or a worktree's `config.worktree` includes.

The host's git follows most includes for a private repository. But an `onbranch:` or a `gitdir:`
can hold for one commit and not for the next, so the jail's git must judge those. The private file
ends by including another that has them, and that only the owner can write.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jail.features.git.storage import hiding, settings, wildcards
from jail.features.git.storage.running import Git, GitError
from jail.features.git.storage.settings import LISTING, Listed, Settings
from jail.features.git.storage.setup import Setup, name_for
from jail.protocol.spec import GIT_FILES

_PREFIX = f"{GIT_FILES}/included."
_JUDGED_IN_A_JAIL = ("includeif.onbranch:", "includeif.gitdir:", "includeif.gitdir/i:")
_MOST_FILES = 256
# The conditions of nested includes, outermost first, and the settings that hold under them.
Group = tuple[list[str], Settings]


class OwnIncludes:
    def __init__(self, given: Setup, git: Git, rows: list[Listed]) -> None:
        """`rows` are what `git` lists for one of those files."""
        self._setup, self._git, self._home = given, git, given.env.get("HOME", "/")
        self._files, self._rows = list[str](), list[tuple[list[str], Listed]]()
        self._add(rows, [], [])

    def _add(self, rows: list[Listed], conditions: list[str], chain: list[str]) -> None:
        open_files, is_skipping = list[str](), False
        for row in rows:
            if row.file in open_files:
                open_files, is_skipping = open_files[: open_files.index(row.file)], False
            elif is_skipping:  # The condition happens to hold on the host.
                continue
            open_files.append(row.file)
            self._rows.append((conditions, row))
            if settings.is_include(key := row.setting[0]):
                self._files.append(file := self._file_of(row))
                is_skipping = key.startswith(_JUDGED_IN_A_JAIL)
                if is_skipping and os.path.isfile(file) and os.path.realpath(file) not in chain:
                    deeper = [*conditions, self._condition(row)]
                    self._add(self._listing(file), deeper, [*chain, os.path.realpath(file)])

    def _listing(self, file: str) -> list[Listed]:
        if len(self._files) > _MOST_FILES:
            raise GitError(f"its config includes more than {_MOST_FILES} files")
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

    @property
    def unconditional(self) -> Settings:
        rows = [row for conditions, row in self._rows if not conditions]
        return [row.setting for row in hiding.shown_settings(self._setup, rows)]

    @property
    def keys(self) -> list[str]:
        return [row.setting[0] for _, row in self._rows]

    def groups(self) -> list[Group]:
        """In git's order. The jail's git reads them last, so they lack what is set again later."""
        groups, later = list[Group](), set[str]()
        for conditions, row in reversed(self._rows):
            if not conditions:
                later.add(row.setting[0])
            elif row.setting[0] not in later and hiding.shown_settings(self._setup, [row]):
                if not groups or groups[0][0] != conditions:
                    groups.insert(0, (conditions, []))
                groups[0][1][:0] = settings.for_a_jail([row.setting], are_local=True)
        return [(each, [*own, *settings.required_filters(own)]) for each, own in groups if own]


def stored_groups(facts: Mapping[str, Any]) -> list[Group]:
    groups = facts.get("groups", ())
    return [(conditions, [(k, v) for k, v in passed]) for conditions, passed in groups]


def include_for(config: str) -> tuple[str, str]:
    """The last setting of the private file, if the host's at `config` has any groups."""
    return "include.path", _PREFIX + name_for(config)


def without_include(private: Settings) -> Settings:
    return [(k, v) for k, v in private if not (k == "include.path" and v.startswith(_PREFIX))]


def files_for(
    config: str, groups: Iterable[Group], in_jail: Callable[[str], Iterable[str]]
) -> dict[str, str]:
    """The texts of the jail's files, by path. The one that includes the others comes last."""
    git_dir = os.path.dirname(config)

    def wordings(condition: str) -> list[str]:
        kind, _, pattern = condition.partition(":")
        if kind == "onbranch":
            return [condition]
        rests = wildcards.rests_below(git_dir, pattern, ignores_case=kind.endswith("/i"))
        names = [settings.literal(name) for name in in_jail(git_dir)]
        return [f"{kind}:{name}{rest}" for rest in sorted(rests) for name in names]

    top, files, includes = include_for(config)[1], dict[str, str](), Settings()
    for conditions, passed in groups:
        for condition in reversed(conditions):
            files[file := f"{top}.{len(files)}"] = settings.text(passed)
            passed = [(f"includeif.{each}.path", file) for each in wordings(condition)]
        includes += passed
    return files | {top: settings.text(includes)}
