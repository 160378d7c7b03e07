"""The settings that the user has for other projects, such as another identity.

The jail gets their conditions alone. Where a command makes one hold, git asks for the files.
"""

import re
import shlex

from jail.features.git.plan.conditions import Group
from jail.features.git.plan.planning import Explanations
from jail.features.git.storage import refusing, settings
from jail.features.git.storage.settings import Settings
from jail.plan.draft import Draft
from jail.plan.planner import JailDraft
from jail.plan.rules import within

_ONLY_FOR_COMMITS = r"(user|author|committer|gpg|commit|tag)\..*"


def files_of(draft: Draft, groups: list[Group]) -> set[str]:
    """Less those that the jail is granted, or has under another condition."""
    resolve = draft.host.resolve
    foreign = {s.file for group in groups if group.is_foreign for s in group.settings}
    if not foreign:
        return foreign
    own = {s.file for group in groups if not group.is_foreign for s in group.settings if s.file}
    known = [rule.path for rule in draft.rules if rule.is_grant]
    known += (resolve(file).path for file in own)
    return {file for file in foreign if not any(within(resolve(file).path, k) for k in known)}


def stand_in(draft: JailDraft, group: Group) -> Settings:
    """By these, git refuses what the group's settings could change."""
    missed = [s for s in group.settings if settings.for_a_jail([s[:2]], are_local=False)]
    if not missed:
        return []
    files = dict.fromkeys(draft.host.resolve(setting.file).path for setting in missed)
    grants = " ".join(f"--read {shlex.quote(file)}" for file in files)
    reason = f"your git settings for this repository are not in the jail; add {grants}"
    # Git records no such name, and prefers it to any `user.name`. So `notes` and `commit-tree`,
    # which read no setting of their own, fail too. They print only the name, so each is unique.
    explanations = draft.facts[Explanations]
    nobody = f"<;:,:;{',' * len(explanations)}>"
    explanations[f" {nobody}"] = reason
    is_narrow = all(re.fullmatch(_ONLY_FOR_COMMITS, setting.key) for setting in missed)
    commands = f"{refusing.COMMITTING} stash tag" if is_narrow else refusing.WRITING
    refusals = refusing.refusing(dict.fromkeys(commands.split(), f"jail: {reason}\n"))
    return [*refusals, ("author.name", nobody), ("committer.name", nobody)]
