"""The repositories in a jail that the user made, and the remotes that the user added."""

import functools
from collections.abc import Callable, Iterator

from jail.features.git.plan import linked
from jail.features.git.plan.config_files import Reader
from jail.features.git.storage import hosts_own, layout, notes, vetted
from jail.features.git.storage.settings import generic
from jail.plan import untrusted, walk
from jail.plan.planner import JailDraft
from jail.plan.rules import Access


class UsersRepositories:
    def __init__(self, draft: JailDraft, reader: Reader) -> None:
        self._draft, self._reader = draft, reader

    def has_git_dir(self, is_wanted: Callable[[str], bool]) -> bool:
        state_dir = self._draft.host.state_dir
        return any(
            is_wanted(common)
            and hosts_own.is_users(state_dir, top)
            and not vetted.Record(state_dir).is_made_by_jail(f"{top}/.git")
            for top, common in self._repositories.items()
        )

    def has_url(self, is_wanted: Callable[[str], bool]) -> bool:
        host, configs = self._draft.host, {t: f"{d}/config" for t, d in self._repositories.items()}
        self._reader.load(configs.values())
        return any(
            generic(setting.key) == "remote.*.url"
            and is_wanted(setting.value)
            and hosts_own.is_users(host.state_dir, top)
            and not notes.knows_remote(host, config, setting.key, setting.value)
            for top, config in configs.items()
            for setting in self._reader.settings([config])
        )

    @functools.cached_property
    def _repositories(self) -> dict[str, str]:
        """The common git directory of each work tree, whoever made it."""
        found = ((top, linked.git_dir_of(self._draft, top)) for top in self._work_trees())
        return {top: layout.common_dir_of(git_dir.path) for top, git_dir in found if git_dir}

    def _work_trees(self) -> Iterator[str]:
        """A read-only grant is not searched, since it may be vast and no commit is made there."""
        grants = [rule for rule in self._draft.rules if rule.is_grant and rule.is_dir]
        yield from (rule.path for rule in grants)
        for tree in untrusted.outermost(r.path for r in grants if r.access == Access.WRITE):
            yield from self._found_in(tree)

    def _found_in(self, tree: str) -> list[str]:
        host = self._draft.host
        walked = walk.shared(host.resolve(host.state_dir).path, [tree], host.machine)
        walked.refresh()
        found = walked.work_trees

        def is_same() -> bool:
            walked.refresh()
            return walked.work_trees == found

        host.launch_checks.append(is_same)
        return found
