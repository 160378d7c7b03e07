"""The user's git settings: those that hold in the workspace, and all that could in a jail."""

import os
import re

from jail.features.git.plan import asking, conditions, config_files, linked, withheld
from jail.features.git.plan.conditions import Group, Includes
from jail.features.git.plan.config_files import Reader, Setting
from jail.features.git.plan.users_repositories import UsersRepositories
from jail.features.git.storage import layout, settings
from jail.features.git.storage.needed_files import FILES, HOOKS_PATH
from jail.plan.planner import JailDraft
from jail.plan.rules import Rank, deepest

PATHS = (*FILES, "commit.template", HOOKS_PATH)  # Git reads what only the last of each names.
# In the user's configuration directory.
_DEFAULT_FILES = {"core.excludesfile": "git/ignore", "core.attributesfile": "git/attributes"}


class UsersSettings:
    def __init__(self, draft: JailDraft, reader: Reader) -> None:
        self._draft, self._reader, host = draft, reader, draft.host
        is_wanted = "git" in draft.profile.settings
        files = config_files.outer_files(host, reader.program) if is_wanted else []
        git_dir = linked.git_dir_of(draft, draft.workspace)
        own = [f"{layout.common_dir_of(git_dir.path)}/config"] if git_dir else []
        reader.load(files + own)
        outer, local = reader.settings(files), reader.settings(own)
        self.hidden = self._hidden(outer + local)  # By path. The deepest decides.
        self.remote_urls = [
            s.value for s in local if re.fullmatch(r"remote\..*\.(push)?url", s.key)
        ]
        if keys := [setting.key for setting in outer if setting.is_conditional_include]:
            if git_dir and any(key.startswith("includeif.onbranch:") for key in keys):
                host.read(f"{git_dir.path}/HEAD", 1)  # So that the plan goes stale with the branch.
            outer = self._judged()
        defaults = [
            Setting(key, f"{host.config_home}/{name}", "") for key, name in _DEFAULT_FILES.items()
        ]
        variables = config_files.from_variables(host) * is_wanted
        repositories = UsersRepositories(draft, reader, self.hidden)
        included = Includes(draft, reader, outer, repositories).groups(files)
        shown = (Group(each.conditions, self._shown(each.settings)) for each in included)
        groups = _without_overridden_paths([Group((), defaults), *shown, Group((), variables)])
        possible = [group for group in groups if group.can_hold]
        foreign = withheld.files_of(draft, possible)
        self.groups = [group.only(lambda s: s.file not in foreign) for group in possible]
        self.withheld = [group.only(lambda s: s.file in foreign) for group in possible]
        # Those that hold in the workspace.
        self.outer = [s for s in self._shown(outer) if s.file not in foreign] + variables
        self.local = self._shown(local)  # The workspace's own.

    def _shown(self, some: list[Setting]) -> list[Setting]:
        hidden = self._among(self.hidden, some)
        return [each for each in some if each.file not in hidden]

    def _among(self, hidden: dict[str, bool], some: list[Setting]) -> set[str]:
        files = {each.file for each in some} if hidden else ()
        return {file for file in files if deepest(hidden, self._draft.host.resolve(file).path)}

    def _hidden(self, loaded: list[Setting]) -> dict[str, bool]:
        """What the profile's `hide` covers, and all that such a file among these includes."""
        rules, resolve = self._draft.rules, self._draft.host.resolve
        named = [r.path for r in rules if not r.visible and r.why.startswith("files.hide")]
        if not named:
            return {}
        hidden = {rule.path: False for rule in rules if rule.is_grant}
        hidden |= {rule.path: True for rule in rules if rule.rank == Rank.HIDE and not rule.visible}
        hidden = dict.fromkeys(named, True) | hidden
        included = self._reader.settings(sorted(self._among(hidden, loaded)))
        return hidden | {resolve(setting.file).path: True for setting in included}

    def _judged(self) -> list[Setting]:
        draft, env = self._draft, {"PWD": conditions.entered_by(self._draft)}
        listed = asking.ask(draft, self._reader, draft.workspace, settings.LISTING, env)
        if listed is None:
            env = asking.environment(draft) | {"GIT_DIR": "/dev/null"}
            answer = self._reader.ask(settings.LISTING, env)
            listed = os.fsdecode(answer.output) if answer else ""
        rows = settings.parse_listing(listed)
        return [Setting(*row.setting, row.file) for row in rows if row.is_outer]


def _without_overridden_paths(groups: list[Group]) -> list[Group]:
    """A jail needs no file that git would never read."""
    overridden, kept = set[str](), []
    for group in reversed(groups):
        own = []
        for setting in reversed(group.settings):
            if setting.key not in overridden:
                own.append(setting)
            if setting.key in PATHS and not group.conditions:
                overridden.add(setting.key)
        kept.append(Group(group.conditions, own[::-1]))
    return kept[::-1]
