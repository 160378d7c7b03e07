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
from jail.linux import libc
from jail.plan import system
from jail.plan.planner import JailDraft
from jail.plan.rules import Rank, moved, within

_MOST_SETTINGS = 200_000  # Files can include each other many times over.
_SHORTEST_TOKEN = 20
_WILDCARD = r"[*?[]"
_ANYTHING = "/**/*"  # Below a directory.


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

    @property
    def is_exact(self) -> bool:
        return all(condition.is_exact for condition in self.conditions)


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
            return self._of_directory(kind, self._expanded(pattern, include.file))
        holds = kind == "hasconfig" and self._holds_for_workspace(include)
        if kind == "hasconfig" and pattern != without_login(pattern):
            # Only a URL that a command has set has a login in the jail.
            wordings = (*_with_masked_login(written), *(self._whole_workspace() if holds else ()))
            return Condition(wordings, is_exact=False)
        # The workspace's remotes may be hidden.
        return Condition((written, *(self._workspaces_repository() if holds else ())))

    def _of_directory(self, kind: str, pattern: str) -> Condition:
        ignores_case = kind.endswith("/i")
        in_jail = dict.fromkeys(self._in_jail(pattern, ignores_case=ignores_case))
        is_plain = pattern.startswith("/") and not re.search(_WILDCARD, pattern.removesuffix("**"))
        rests = rests_below(self._draft.workspace, pattern, ignores_case=ignores_case)
        is_near = is_plain or not {_ANYTHING, "/.git"}.isdisjoint(rests)
        return Condition(tuple(f"{kind}:{each}" for each in in_jail), is_near=is_near)

    def _expanded(self, pattern: str, file: str) -> str:
        host = self._draft.host
        if pattern.startswith("~/"):
            return literal(host.resolve(host.home).path) + pattern[1:]
        if pattern.startswith("./"):
            return literal(os.path.dirname(host.resolve(file).path)) + pattern[1:]
        return os.path.expanduser(pattern)

    def _in_jail(self, pattern: str, *, ignores_case: bool) -> Iterator[str]:
        """The pattern for each directory that the jail has where it could match."""
        draft = self._draft
        grants = (rule for rule in draft.rules if rule.is_grant and rule.rank > Rank.WORKSPACE)
        names = {(rule.path, rule.mount_at or rule.path) for rule in grants if rule.is_dir}
        names.add((draft.workspace, self._workspace_in_jail))
        has_moves = any(on_host != in_jail for on_host, in_jail in names)
        names.add((entered_by(draft), self._workspace_in_jail))
        git_dir = linked.git_dir_of(draft, draft.workspace)
        if git_dir and not within(git_dir.path, draft.workspace):
            names.add((git_dir.path, git_dir.path))
        if not pattern.startswith("/"):
            names |= {(own, own) for own in ("/tmp", system.HOME)}
        for on_host, in_jail in sorted(names):
            for rest in rests_below(on_host, pattern, ignores_case=ignores_case):
                # As it is, the pattern could also match the jail's name for a moved directory.
                is_same = on_host == in_jail and not has_moves
                yield pattern if is_same else literal(in_jail.rstrip("/")) + rest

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
            yield f"gitdir:{literal(moved(found.path, workspace, self._workspace_in_jail))}"


def _with_masked_login(condition: str) -> tuple[str, ...]:
    """Of a name that is long enough for a token, only its length stays. Nothing, of a password."""
    if not (login := re.fullmatch(r"(.*?://)([^/:]*)(@.*)", condition)):
        return ()
    name = login[2] if len(login[2]) < _SHORTEST_TOKEN else re.sub(r"[^*]", "?", login[2])
    return (login[1] + name + login[3],)


def rests_below(directory: str, pattern: str, *, ignores_case: bool) -> list[str]:
    """A `gitdir:` pattern matches a path in `directory` if one of these matches the rest of it."""
    fold = str.lower if ignores_case else str

    def after(name: str, parts: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        if parts[:1] == ("**",):
            yield parts
            yield from after(name, parts[1:])
        elif parts and libc.fnmatch(fold(parts[0]), fold(name)):
            yield parts[1:]

    whole = re.sub(
        r"/(\*\*+)?$", _ANYTHING, pattern if pattern.startswith("/") else f"**/{pattern}"
    )
    rests = {tuple(re.sub(r"(^|/)\*\*+(/\*\*+)*(?=/)", r"\1**", whole).split("/"))}
    for name in directory.rstrip("/").split("/"):
        rests = {rest for parts in rests for rest in after(name, parts)}
    return sorted("/".join(("", *rest)) for rest in rests)
