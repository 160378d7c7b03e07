"""The repositories in a jail that the user made, and the remotes that the user added."""

import functools
from collections.abc import Callable, Iterator

from jail.features.git.plan import linked
from jail.features.git.plan.config_files import Reader
from jail.features.git.storage import hosts_own, layout, notes, vetted
from jail.features.git.storage.settings import is_url
from jail.plan import untrusted, walk
from jail.plan.planner import JailDraft
from jail.plan.rules import Access, deepest


class UsersRepositories:
    def __init__(self, draft: JailDraft, reader: Reader, hidden: dict[str, bool]) -> None:
        """`hidden` goes by path, and the deepest decides."""
        self._draft, self._reader, self._hidden = draft, reader, hidden

    def has_git_dir(self, is_wanted: Callable[[str], bool]) -> bool:
        """A jail's bare repository has no note, but the `.git` of its worktree is on record."""
        record = vetted.Record(self._draft.host.state_dir)
        return any(
            is_wanted(common) and self._is_users(top) and not record.is_made_by_jail(f"{top}/.git")
            for top, common in self._repositories.items()
        )

    def has_url(self, is_wanted: Callable[[str], bool]) -> bool:
        return any(is_wanted(url) and self._is_users(top, url) for top, url in self._urls)

    def _is_users(self, top: str, url: str = "") -> bool:
        state_dir, common = self._draft.host.state_dir, self._repositories[top]
        is_vetted = hosts_own.is_users(state_dir, top)
        return is_vetted and not notes.is_from_a_jail(state_dir, common, url)

    @functools.cached_property
    def _urls(self) -> list[tuple[str, str]]:
        """Each after its work tree."""
        configs = {top: f"{common}/config" for top, common in self._repositories.items()}
        self._reader.load(configs.values())
        own = ((top, self._reader.settings([config])) for top, config in configs.items())
        return [(top, each.value) for top, settings in own for each in settings if is_url(each.key)]

    @functools.cached_property
    def _repositories(self) -> dict[str, str]:
        """The common git directory of each work tree, whoever made it, unless that is hidden."""
        found = ((top, linked.git_dir_of(self._draft, top)) for top in self._work_trees())
        common = {top: layout.common_dir_of(git_dir.path) for top, git_dir in found if git_dir}
        return {
            top: git_dir
            for top, git_dir in common.items()
            # The workspace is this jail's project, even if the jail may not read its config.
            if top == self._draft.workspace or not deepest(self._hidden, f"{git_dir}/config")
        }

    def _work_trees(self) -> Iterator[str]:
        """A read-only grant is not searched, since it may be vast and no commit is made there."""
        grants = [rule for rule in self._draft.rules if rule.is_grant and rule.is_dir]
        yield from (rule.path for rule in grants)
        for tree in untrusted.outermost(r.path for r in grants if r.access == Access.WRITE):
            yield from walk.found_for_plan(
                self._draft.host, tree, lambda each: each.work_trees, since=self._draft.began
            )
