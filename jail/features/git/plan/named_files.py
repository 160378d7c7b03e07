"""The hooks and other files that git's settings name, and which of them a jail may have."""

import re

from jail.features.git.plan.config_files import Reader, Setting
from jail.features.git.plan.users_settings import UsersSettings
from jail.features.git.storage.needed_files import FILES, HOOKS, HOOKS_PATH, home_of_hooks
from jail.plan.host import Resolved
from jail.plan.planner import JailDraft
from jail.plan.rules import Access, within

# A file with such a name is no secret, so even a setting that a jail wrote may name it.
_HARMLESS_NAME = r"(?i).*/[^/]*(ignore|exclude|attributes)[^/]*"


class NamedFiles:
    def __init__(self, draft: JailDraft, reader: Reader) -> None:
        self._draft, self._reader = draft, reader

    def by(self, setting: Setting) -> Resolved:
        return self._draft.host.resolve(self._path(setting))

    def hooks_in(self, setting: Setting) -> dict[str, Resolved]:
        found = {name: self._draft.host.resolve(f"{self._path(setting)}/{name}") for name in HOOKS}
        return {name: each for name, each in found.items() if each.is_program}

    def may_copy(self, setting: Setting) -> bool:
        """Whether the file that it names may come in without a grant."""
        file = self.by(setting)
        is_users = self._is_users(setting) and self._draft.is_trusted(file)
        return is_users or bool(re.fullmatch(_HARMLESS_NAME, file.path))

    def offer(self, users: UsersSettings) -> None:
        """Only what looks like its kind. Otherwise a setting could grant any file."""
        own = {each.key: each for each in users.local if self._draft.profile.has_host_workspace}
        holding = [setting[:2] for setting in users.outer]
        outer = (
            setting
            for group in users.groups
            for setting in group.settings
            if setting.key == HOOKS_PATH
            # Another project's hooks are none of this jail's business.
            and (setting[:2] in holding or all(each.is_near for each in group.conditions))
        )
        for setting in (*filter(self._is_users, outer), own.get(HOOKS_PATH)):
            if setting and (hooks := self.hooks_in(setting)):
                directory = self._path(setting)
                for path in (home_of_hooks(directory), *(f"{directory}/{name}" for name in hooks)):
                    self._offer(path, "your git hooks")
        for setting in filter(None, map(own.get, FILES)):
            if (file := self.by(setting)).is_file and re.fullmatch(_HARMLESS_NAME, file.path):
                self._offer(self._path(setting), setting.key)

    def _offer(self, path: str, why: str) -> None:
        found, rules = self._draft.host.resolve(path), self._draft.rules_in_place
        granted = (rule.path for rule in rules if rule.access in (Access.READ, Access.WRITE))
        if found.links or not any(within(found.path, each) for each in granted):
            self._draft.offer(path, why)

    def _is_users(self, setting: Setting) -> bool:
        """A setting that a jail wrote could name any secret."""
        return not setting.file or self._draft.is_trusted(self._draft.host.resolve(setting.file))

    def _path(self, setting: Setting) -> str:
        return self._reader.path(setting.value, self._draft.workspace)
