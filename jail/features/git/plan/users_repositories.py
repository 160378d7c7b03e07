"""The repositories in a jail that the user made, and the remotes that the user added."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator

from jail.features.git.plan import linked
from jail.features.git.plan.config_files import Reader
from jail.features.git.storage import hosts_own, layout, notes, vetted
from jail.features.git.storage.settings import MADE_BY_JAIL, Values, by_key, is_url
from jail.plan import untrusted, walk
from jail.plan.planner import JailDraft
from jail.plan.rules import Access, ancestors, deepest, within
from jail.policy.executed import HELD, WORK_TREES


class UsersRepositories:
    def __init__(self, draft: JailDraft, reader: Reader, hidden: dict[str, bool]) -> None:
        """`hidden` goes by path, and the deepest decides."""
        self._draft, self._reader, self._hidden = draft, reader, hidden

    @property
    def workspaces_shown_urls(self) -> list[str]:
        resolve, common = self._draft.host.resolve, self._granted.get(self._draft.workspace)
        own = self._reader.settings([f"{common}/config"] if common else [])
        urls = (setting for setting in own if is_url(setting.key))
        return [each.value for each in urls if not deepest(self._hidden, resolve(each.file).path)]

    def has_git_dir(self, is_wanted: Callable[[str], bool]) -> bool:
        return any(
            is_wanted(common)
            and MADE_BY_JAIL not in self._settings(common)
            and self._counts(top, common)
            for top, common in self._repositories()
        )

    def git_dirs_with(self, is_wanted: Callable[[str], bool]) -> Iterator[str]:
        """The common git directories in which the user has given a remote such a URL."""
        for top, common in self._repositories():
            if any(map(is_wanted, self._users_urls(common))) and self._counts(top, common):
                yield common

    def _users_urls(self, common: str) -> Iterator[str]:
        host, values = self._draft.host, self._settings(common)
        for key in filter(is_url, values):
            yield from notes.users_urls(host, f"{common}/config", values, key)

    def _settings(self, common: str) -> Values:
        return by_key(setting[:2] for setting in self._reader.settings([f"{common}/config"]))

    def _counts(self, top: str, common: str) -> bool:
        """The user chose the grants. A clone inside one counts if a jail's would have been marked.

        Bare repositories, and those in held directories, come from a jail as plain files.
        """
        main, is_in_dot_git, _ = f"{common}/".partition("/.git/")
        is_known = top in self._granted or (
            is_in_dot_git and not any(map(self._is_held, {top, main}))
        )
        return bool(is_known) and hosts_own.is_users(self._draft.host.state_dir, top)

    def _is_held(self, top: str) -> bool:
        """By a directory's name, or by the record that an earlier jail held it."""
        draft, record = self._draft, vetted.Record(self._draft.host.state_dir)
        held = (
            each
            for each in (top, *ancestors(top))
            if each.removeprefix(f"{draft.workspace}/") in HELD or record.has(each)
        )
        return any(
            not (within(top, f"{os.path.dirname(each)}/{WORK_TREES}") or each.endswith(WORK_TREES))
            for each in held
        )

    def _repositories(self) -> Iterator[tuple[str, str]]:
        """Each work tree with its common git directory. Those that take no search come first."""
        yield from self._granted.items()
        yield from self._nested.items()

    @functools.cached_property
    def _granted(self) -> dict[str, str]:
        return self._load(rule.path for rule in self._draft.rules if rule.is_grant and rule.is_dir)

    @functools.cached_property
    def _nested(self) -> dict[str, str]:
        """A read-only grant is not searched, since it may be vast and no commit is made there."""
        host, began = self._draft.host, self._draft.began
        grants = (rule for rule in self._draft.rules if rule.is_grant and rule.is_dir)
        return self._load(
            top
            for tree in untrusted.outermost(r.path for r in grants if r.access == Access.WRITE)
            for top in walk.found_for_plan(host, tree, lambda each: each.work_trees, since=began)
        )

    def _load(self, tops: Iterable[str]) -> dict[str, str]:
        """The common git directory of each that has one, unless its config is hidden."""
        found = ((top, linked.git_dir_of(self._draft, top)) for top in tops)
        commons = {top: layout.common_dir_of(git_dir.path) for top, git_dir in found if git_dir}
        shown = {
            top: common
            for top, common in commons.items()
            # The workspace is this jail's project, even if the jail may not read its config.
            if top == self._draft.workspace or not deepest(self._hidden, f"{common}/config")
        }
        self._reader.load(f"{common}/config" for common in shown.values())
        return shown
