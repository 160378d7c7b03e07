"""The settings that the caller's git would apply in the workspace, and what the jail can reach."""

import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jail.features.git.plan import config as git_config
from jail.features.git.plan.config import Reader, Setting
from jail.features.git.plan.planning import Found
from jail.features.git.plan.repositories import git_dir_of, pointer
from jail.plan.draft import Draft
from jail.plan.rules import Rules, decide, within


class Reach(NamedTuple):
    """Answers about the planned jail, for paths of the host."""

    rules: Rules
    workspace: str
    mounted_at: str
    env: Mapping[str, str]  # The variables that the profile grants.
    has_shell: bool

    def name_of(self, path: str) -> str:
        if within(path, self.workspace):
            return self.mounted_at + path.removeprefix(self.workspace)
        return path

    def sees(self, path: str) -> bool:
        rule = decide(self.rules, self.name_of(path))
        return rule is not None and rule.from_host

    def hides(self, path: str) -> bool:
        rule = decide(self.rules, self.name_of(path))
        return rule is not None and not rule.visible


class Scopes(NamedTuple):
    outer: list[Setting]  # From the system and global files and from variables, in git's order.
    local: dict[str, Setting]  # From the repository, which git in the jail reads for itself.
    caveats: list[str]


def read(draft: Draft, found: Found) -> Scopes:
    reader, host = found.reader, draft.host
    files = git_config.outer_files(host, reader.program)
    git_dir = git_dir_of(draft, draft.workspace)
    own = []
    if git_dir:
        common = pointer(draft, f"{git_dir.path}/commondir").path
        own = [f"{common}/config", f"{git_dir.path}/config.worktree"]
    reader.load(files + own)
    outer, local, caveats = reader.settings(files), reader.settings(own), []
    conditions = [setting.key for setting in outer if setting.is_conditional_include]
    if conditions:
        asked = _ask(draft, reader, git_dir.path, own, outer + local) if git_dir else None
        if asked is None or any(key.startswith("includeif.onbranch:") for key in conditions):
            when = "were not applied" if asked is None else "were judged when the jail opened"
            caveats.append(f"the includeIf sections of your git settings {when}")
        outer = [s for file in files for s in _unconditional(reader, file, set())]
        outer = outer if asked is None else asked
    caveats += (f"it was made without the settings in {file}" for file in reader.unread[:1])
    outer += git_config.from_variables(host)
    return Scopes(outer, {setting.key: setting for setting in local}, caveats)


def _unconditional(reader: Reader, file: str, seen: set[str]) -> Iterator[Setting]:
    seen.add(file)
    for setting in reader.own(file):
        yield setting
        if setting.key == "include.path" and (path := reader.included(setting)) not in seen:
            yield from _unconditional(reader, path, seen)


def _ask(
    draft: Draft, reader: Reader, git_dir: str, own: list[str], settings: list[Setting]
) -> list[Setting] | None:
    """Have git judge the conditions. It opens the repository's files for that, and runs nothing."""
    host = draft.host
    opened = [*own, f"{git_dir}/HEAD", f"{git_dir}/commondir"]
    opened += (reader.included(setting) for setting in settings if setting.is_include)
    if reader.unread or any(f.mode and not f.is_file for f in map(host.resolve, opened)):
        return None  # A FIFO would hold git up.
    if any(setting.key.startswith("includeif.onbranch:") for setting in settings):
        host.read(f"{git_dir}/HEAD", 1)  # So that the plan goes stale with the branch.
    env = {"HOME": host.home, "XDG_CONFIG_HOME": host.config_home, "GIT_DIR": git_dir}
    for name in ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM"):
        if (value := host.variable(name)) is not None:
            env[name] = value
    answer = reader.ask(["config", "--list", "-z", "--show-scope", "--show-origin"], env)
    if answer is None or not answer.succeeded:
        return None
    fields, applied = os.fsdecode(answer.output).split("\0"), []
    for scope, origin, entry in zip(fields[::3], fields[1::3], fields[2::3], strict=False):
        if scope in ("system", "global"):
            key, value = git_config.split_entry(entry)
            applied.append(Setting(key, value, origin.removeprefix("file:")))
    return applied
