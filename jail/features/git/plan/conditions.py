"""The user's `includeIf` conditions, worded for the jail's git to judge.

A command can make a repository, add a remote or switch branches, and commit at once. Only the
jail's git learns in time which settings hold then.
"""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jail.features.git.plan import linked
from jail.features.git.plan.config_files import MAX_INCLUDE_DEPTH, Reader, Setting
from jail.features.git.storage.settings import literal, without_login
from jail.plan import system
from jail.plan.planner import JailDraft
from jail.plan.rules import Rank, within

_MOST_SETTINGS = 200_000  # Files can include each other many times over.
_WILDCARD = r"[*?[]"


class Condition(NamedTuple):
    wordings: tuple[str, ...]  # It holds in the jail if one of these does.
    is_exact: bool = True  # Whether it then holds just where it does on the host.
    is_near: bool = False  # Whether it names a directory in or above one of the jail's.


Conditions = tuple[Condition, ...]  # Of nested includes, outermost first.


class Group(NamedTuple):
    """Settings that follow each other, and hold together."""

    conditions: Conditions
    settings: list[Setting]

    @property
    def can_hold(self) -> bool:
        return all(condition.wordings for condition in self.conditions)


def entered_by(draft: JailDraft) -> str:
    """The workspace as the user's shell names it. Git matches that path too."""
    here = draft.host.variable("PWD") or ""
    is_same = here.startswith("/") and draft.host.resolve(here).path == draft.workspace
    return here if is_same else draft.workspace


class Includes:
    def __init__(self, draft: JailDraft, reader: Reader, judged: list[Setting]) -> None:
        """`judged` is what the host's git lists in the workspace."""
        self._draft, self._reader, self._judged = draft, reader, judged
        self._workspace_in_jail = draft.workspace
        if draft.profile.has_host_workspace:
            self._workspace_in_jail = system.workspace_path(
                draft.profile, draft.workspace, draft.system_dirs
            )

    def groups(self, files: Sequence[str]) -> list[Group]:
        """In git's order."""
        walked = (pair for file in files for pair in self._walk((file,), ()))
        runs = itertools.groupby(itertools.islice(walked, _MOST_SETTINGS), lambda pair: pair[0])
        return [Group(conditions, [setting for _, setting in run]) for conditions, run in runs]

    def _walk(
        self, files: tuple[str, ...], conditions: Conditions
    ) -> Iterator[tuple[Conditions, Setting]]:
        for setting in self._reader.own(files[-1]):
            yield conditions, setting
            if setting.is_include and len(files) <= MAX_INCLUDE_DEPTH:
                deeper = (*files, self._reader.included(setting))
                own = [self._condition(setting)] if setting.is_conditional_include else []
                yield from self._walk(deeper, (*conditions, *own))

    def _condition(self, include: Setting) -> Condition:
        written = include.key.removeprefix("includeif.").removesuffix(".path")
        kind, _, pattern = written.partition(":")
        if kind in ("gitdir", "gitdir/i"):
            return self._of_directory(include, kind, self._expanded(pattern, include.file))
        holds = kind == "hasconfig" and self._holds_for_workspace(include)
        if kind == "hasconfig" and pattern != without_login(pattern):
            # The jail's URLs have no login, so its git could never match this.
            return Condition(self._whole_workspace() if holds else (), is_exact=False)
        # The workspace's remotes may be hidden.
        return Condition((written, *(self._workspaces_repository() if holds else ())))

    def _of_directory(self, include: Setting, kind: str, pattern: str) -> Condition:
        draft = self._draft
        wordings = [f"{kind}:{each}" for each in dict.fromkeys(self._in_jail(pattern))]
        names = {self._workspace_in_jail, entered_by(draft), draft.workspace}
        if len(names) > 1 and self._holds_for_workspace(include):
            wordings += self._whole_workspace()
        is_plain = pattern.startswith("/") and not re.search(_WILDCARD, pattern.removesuffix("**"))
        has_moves = self._workspace_in_jail != draft.workspace or any(
            r.mount_at for r in draft.rules
        )
        return Condition(tuple(dict.fromkeys(wordings)), is_plain or not has_moves, is_plain)

    def _expanded(self, pattern: str, file: str) -> str:
        host = self._draft.host
        if pattern.startswith("~/"):
            return literal(host.resolve(host.home).path) + pattern[1:]
        if pattern.startswith("./"):
            return literal(os.path.dirname(host.resolve(file).path)) + pattern[1:]
        return os.path.expanduser(pattern)

    def _in_jail(self, pattern: str) -> Iterator[str]:
        """The pattern for each directory that the jail has where it could match."""
        draft = self._draft
        names = {(name, self._workspace_in_jail) for name in (draft.workspace, entered_by(draft))}
        names |= {(r.path, r.mount_at or r.path) for r in draft.rules if r.rank > Rank.WORKSPACE}
        if git_dir := linked.git_dir_of(draft, draft.workspace):
            names.add((git_dir.path, git_dir.path))
        start = os.path.dirname(re.split(r"[*?[\\]", pattern)[0]).lower() or "/"
        for on_host, in_jail in sorted(names):
            top, lower = f"{literal(on_host)}/", on_host.lower()
            if on_host != in_jail and pattern.startswith(top):
                yield f"{literal(in_jail)}/{pattern.removeprefix(top)}"
            elif on_host != in_jail and pattern.endswith("/") and top.startswith(pattern):
                yield f"{literal(in_jail)}/"
            elif not pattern.startswith("/") or within(lower, start) or within(start, lower):
                yield pattern

    def _holds_for_workspace(self, include: Setting) -> bool:
        """Git then lists the included file's settings right after it."""
        resolve = self._draft.host.resolve
        included = resolve(self._reader.included(include)).path
        return any(
            setting[:2] == include[:2] and resolve(following.file).path == included
            for setting, following in itertools.pairwise(self._judged)
        )

    def _whole_workspace(self) -> tuple[str, ...]:
        return f"gitdir:{literal(self._workspace_in_jail)}/", *self._workspaces_repository()

    def _workspaces_repository(self) -> Iterator[str]:
        workspace = self._draft.workspace
        if found := linked.git_dir_of(self._draft, workspace):
            is_inside = within(found.path, workspace)
            moved = self._workspace_in_jail + found.path.removeprefix(workspace)
            yield f"gitdir:{literal(moved if is_inside else found.path)}"
