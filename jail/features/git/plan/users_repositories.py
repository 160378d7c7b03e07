"""The repositories in a jail that the user made, and the remotes that the user added."""

import functools
from collections.abc import Callable, Iterable, Iterator

from jail.features.git.plan import linked
from jail.features.git.plan.config_files import Reader
from jail.features.git.storage import hosts_own, layout, notes, origins
from jail.features.git.storage.settings import MADE_BY_JAIL, Values, by_key, is_url
from jail.plan import untrusted, walk
from jail.plan.planner import JailDraft
from jail.plan.rules import Access, deepest
from jail.policy.git_logins import without_login


class UsersRepositories:
    def __init__(self, draft: JailDraft, reader: Reader, hidden: dict[str, bool]) -> None:
        """`hidden` goes by path, and the deepest decides."""
        self._draft, self._reader, self._hidden = draft, reader, hidden

    def granted_with_only_unseen(self, is_wanted: Callable[[str], bool]) -> Iterator[str]:
        """The common git directories with such a URL, none of which is such as a jail sees it."""
        resolve = self._draft.host.resolve
        for common in self._granted.values():
            urls = [s for s in self._reader.settings([f"{common}/config"]) if is_url(s.key)]
            wanted = [each for each in urls if is_wanted(each.value)]
            shown = (each for each in wanted if not deepest(self._hidden, resolve(each.file).path))
            if wanted and not any(is_wanted(without_login(each.value)) for each in shown):
                yield common

    def has_git_dir(self, is_wanted: Callable[[str], bool]) -> bool:
        def is_users(common: str) -> bool:
            values = self._settings(common)  # Without a config, it could have no mark.
            return bool(values) and MADE_BY_JAIL not in values

        found = self._repositories()
        return any(is_wanted(d) and is_users(d) and self._counts(top, d) for top, d in found)

    def has_url(self, is_wanted: Callable[[str], bool]) -> bool:
        """Whether the user has given such a URL to a remote."""
        return any(
            any(map(is_wanted, self._users_urls(common))) and self._counts(top, common)
            for top, common in self._repositories()
        )

    def _users_urls(self, common: str) -> Iterator[str]:
        host, values = self._draft.host, self._settings(common)
        for key in filter(is_url, values):
            yield from notes.users_urls(host, f"{common}/config", values, key)

    def _settings(self, common: str) -> Values:
        """In a jail's clone, the jail may have written an included file, which has no marks."""
        own = self._reader.own(config := f"{common}/config")
        is_jails = any(setting.key == MADE_BY_JAIL for setting in own)
        return by_key(s[:2] for s in (own if is_jails else self._reader.settings([config])))

    def _counts(self, top: str, common: str) -> bool:
        """The user chose the grants. A clone in one counts if a jail's would have been marked."""
        is_known = top in self._granted or origins.can_be_marked(common)
        return is_known and hosts_own.is_users(self._draft.host.state_dir, top)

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
