"""The remotes that the user, and no jail, has given the repositories of this jail."""

from collections.abc import Callable

from jail.features.git.plan import linked
from jail.features.git.plan.config_files import Reader, Setting
from jail.features.git.storage import hosts_own, layout, notes
from jail.features.git.storage.settings import generic
from jail.plan.planner import JailDraft


class WorkTrees(list[str]):
    """Those in the jail's writable trees, from the planner that finds them."""


class UsersRemotes:
    def __init__(self, draft: JailDraft, reader: Reader, outer: list[Setting]) -> None:
        self._draft, self._reader, self._outer = draft, reader, outer

    def has(self, is_wanted: Callable[[str], bool]) -> bool:
        """Whether one of them has such a URL."""
        draft, host = self._draft, self._draft.host

        def wanted(settings: list[Setting]) -> list[Setting]:
            return [s for s in settings if generic(s.key) == "remote.*.url" and is_wanted(s.value)]

        configs = {
            top: f"{layout.common_dir_of(git_dir.path)}/config"
            for top in (draft.workspace, *(draft.facts.get(WorkTrees) or ()))
            if (git_dir := linked.git_dir_of(draft, top))
        }
        self._reader.load(configs.values())
        return bool(wanted(self._outer)) or any(
            hosts_own.is_users(host.state_dir, top)
            and not notes.knows_remote(host, config, url.key, url.value)
            for top, config in configs.items()
            for url in wanted(self._reader.settings([config]))
        )
