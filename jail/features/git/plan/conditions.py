"""The user's `includeIf` conditions, worded for the jail's git to judge.

A command can make a repository, add a remote or switch branches, and commit at once. Only the
jail's git learns in time which settings hold then. So a command can meet any condition, and one
that is for other projects must not bring their settings in: see `withheld`.
"""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jail.features.git.plan import linked
from jail.features.git.plan.config_files import MAX_INCLUDE_DEPTH, Reader, Setting
from jail.features.git.plan.users_repositories import UsersRepositories
from jail.features.git.storage.settings import is_url, literal
from jail.features.git.storage.wildcards import ANYTHING, condition_of, meets, rests_below
from jail.plan import system
from jail.plan.planner import JailDraft
from jail.plan.rules import Rank, within
from jail.policy.git_logins import without_login

_MOST_SETTINGS = 200_000  # Files can include each other many times over.
_SHORTEST_TOKEN = 20
_WILDCARD = r"[*?[]"


class Condition(NamedTuple):
    wordings: tuple[str, ...]  # It holds in the jail if one of these does.
    is_near: bool = False  # Whether it names a directory in or above one of the jail's.
    is_foreign: bool = False  # Whether it is for other projects, though a command could meet it.
    by_url: str = ""  # A `hasconfig:` one, as the user wrote it. See `url_includes`.
    met_unseen_in: tuple[str, ...] = ()  # Among the granted repositories.

    @property
    def can_hold(self) -> bool:
        return bool(self.wordings or (self.by_url and not self.is_foreign))


Conditions = tuple[Condition, ...]  # Of nested includes, outermost first.


class Group(NamedTuple):
    """Settings that follow each other, and hold together."""

    conditions: Conditions
    settings: list[Setting]

    @property
    def can_hold(self) -> bool:
        return all(condition.can_hold for condition in self.conditions)

    @property
    def is_foreign(self) -> bool:
        return any(condition.is_foreign for condition in self.conditions)

    def only(self, is_kept: Callable[[Setting], bool]) -> "Group":
        return Group(self.conditions, [*filter(is_kept, self.settings)])


def entered_by(draft: JailDraft) -> str:
    """The workspace as the user's shell names it. Git matches that path too."""
    here = draft.host.variable("PWD") or ""
    is_same = here.startswith("/") and draft.host.resolve(here).path == draft.workspace
    return here if is_same else draft.workspace


class Includes:
    def __init__(
        self, draft: JailDraft, reader: Reader, judged: list[Setting], users: UsersRepositories
    ) -> None:
        """`judged` is what the host's git lists in the workspace."""
        self._draft, self._reader, self._judged = draft, reader, judged
        self._users = users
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
        written = condition_of(include.key)
        kind, _, pattern = written.partition(":")
        if kind in ("gitdir", "gitdir/i"):
            return self._of_directory(kind, self._expanded(pattern, include.file))
        if kind != "hasconfig":
            return Condition((written,))
        return self._of_remotes(written)

    def _of_remotes(self, written: str) -> Condition:
        is_met = functools.partial(meets, written)
        everywhere = (setting.value for setting in self._judged if is_url(setting.key))
        is_foreign = not (any(map(is_met, everywhere)) or self._users.has_url(is_met))
        wordings = (written,) if written == without_login(written) else _with_masked_login(written)
        unseen = tuple(self._users.granted_with_only_unseen(is_met))
        return Condition(wordings, is_foreign=is_foreign, by_url=written, met_unseen_in=unseen)

    def _of_directory(self, kind: str, pattern: str) -> Condition:
        below = functools.partial(rests_below, pattern=pattern, ignores_case=kind.endswith("/i"))
        granted = self._directories
        own = () if pattern.startswith("/") else ("/tmp", system.HOME)
        has_moves = any(on_host != in_jail for on_host, in_jail in self._grants)
        wordings = dict.fromkeys(
            # As it is, the pattern could also match the jail's name for a moved directory.
            pattern if on_host == in_jail and not has_moves else literal(in_jail.rstrip("/")) + rest
            for on_host, in_jail in sorted({*granted, *((each, each) for each in own)})
            for rest in below(on_host)
        )
        is_plain = pattern.startswith("/") and not re.search(_WILDCARD, pattern.removesuffix("**"))
        is_near = is_plain or not {ANYTHING, "/.git"}.isdisjoint(below(self._draft.workspace))
        is_own = is_near or any("" in below(f"{top}/.git") for top, _ in granted)
        is_own = is_own or (bool(wordings) and self._users.has_git_dir(lambda d: "" in below(d)))
        in_jail = tuple(f"{kind}:{each}" for each in wordings)
        return Condition(in_jail, is_near=is_near, is_foreign=not is_own)

    def _expanded(self, pattern: str, file: str) -> str:
        host = self._draft.host
        if pattern.startswith("~/"):
            return literal(host.resolve(host.home).path) + pattern[1:]
        if pattern.startswith("./"):
            return literal(os.path.dirname(host.resolve(file).path)) + pattern[1:]
        return os.path.expanduser(pattern)

    @functools.cached_property
    def _grants(self) -> set[tuple[str, str]]:
        """The host's name and the jail's, for the workspace and each granted directory."""
        draft = self._draft
        grants = (rule for rule in draft.rules if rule.is_grant and rule.rank > Rank.WORKSPACE)
        names = {(rule.path, rule.mount_at or rule.path) for rule in grants if rule.is_dir}
        return {*names, (draft.workspace, self._workspace_in_jail)}

    @functools.cached_property
    def _directories(self) -> set[tuple[str, str]]:
        """Those, and the other names by which the host's git knows the workspace's repository."""
        draft = self._draft
        names = {*self._grants, (entered_by(draft), self._workspace_in_jail)}
        git_dir = linked.git_dir_of(draft, draft.workspace)
        if git_dir and not within(git_dir.path, draft.workspace):
            names.add((git_dir.path, git_dir.path))
        return names


def _with_masked_login(condition: str) -> tuple[str, ...]:
    """Of a name that is long enough for a token, only its length stays. Nothing, of a password."""
    if not (login := re.fullmatch(r"(.*?://)([^/:]*)(@.*)", condition)):
        return ()
    name = login[2] if len(login[2]) < _SHORTEST_TOKEN else re.sub(r"[^*]", "?", login[2])
    return (login[1] + name + login[3],)
