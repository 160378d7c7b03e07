"""Asking the host's git about a repository that no jail has had a say in. It runs nothing else."""

import os
from collections.abc import Sequence

from jail.features.git.plan import linked
from jail.features.git.plan.config_files import Reader
from jail.features.git.storage import hosts_own
from jail.features.git.storage.setup import CHOOSING_SETTINGS
from jail.plan.draft import Draft


def environment(draft: Draft) -> dict[str, str]:
    """What chooses the user's own settings."""
    host = draft.host
    env = {"HOME": host.variable("HOME") or host.home, "XDG_CONFIG_HOME": host.config_home}
    return env | {
        name: value for name in CHOOSING_SETTINGS if (value := host.variable(name)) is not None
    }


def ask(
    draft: Draft,
    reader: Reader,
    work_tree: str,
    arguments: Sequence[str],
    env: dict[str, str] | None = None,
) -> str | None:
    git_dir = linked.git_dir_of(draft, work_tree)
    if git_dir is None or not hosts_own.is_users(draft.host.state_dir, work_tree):
        return None
    opened = (
        draft.host.resolve(f"{git_dir.path}/{name}")
        for name in ("HEAD", "config", "commondir", "index")
    )
    if any(file.mode and not file.is_file for file in opened):
        return None  # A FIFO would hold git up.
    options = ["-C", work_tree, "-c", "core.fsmonitor=false", "--literal-pathspecs"]
    answer = reader.ask(
        [*options, *arguments], environment(draft) | {"GIT_ALLOW_PROTOCOL": "", **(env or {})}
    )
    return os.fsdecode(answer.output) if answer and answer.succeeded else None
