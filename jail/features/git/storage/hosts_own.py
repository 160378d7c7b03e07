"""The host's git outside any jail's look: for `diff`, `apply`, `undo` and checkpoints."""

import os
from typing import Any

from jail import places
from jail.features.git.storage import layout, vetted, writers
from jail.features.git.storage.running import Git
from jail.features.git.storage.setup import CHOOSING_SETTINGS, Setup
from jail.plan import programs


def setup_for(workspace: str, account: list[Any] | None = None) -> Setup:
    names = ("HOME", "XDG_CONFIG_HOME", *CHOOSING_SETTINGS)
    return Setup(
        state_dir=os.path.realpath(places.state_dir()),
        store="",
        workspace=workspace,
        workspace_in_jail=workspace,
        trees=[workspace],
        writable={},
        hidden=[],
        held=[],
        mount_points=[],
        git=programs.host_program("git"),
        bwrap="",
        env={name: os.environ[name] for name in names if name in os.environ},
        account=account,
        everywhere=[],
        is_lasting=False,
    )


def is_users(state_dir: str, work_tree: str) -> bool:
    """Whether its `.git` is one that no command has had a say in."""
    dot_git = f"{work_tree}/.git"
    return vetted.Record(state_dir).has(dot_git) or not any(writers.near(state_dir, [dot_git]))


def git_in(given: Setup, work_tree: str, directory: str | None = None) -> Git | None:
    """None without git, or without a repository of the user's there."""
    git_dir = layout.git_dir_of(work_tree)
    if given.git is None or git_dir is None or not is_users(given.state_dir, work_tree):
        return None
    return Git(given, directory or work_tree, {"GIT_DIR": git_dir, "GIT_WORK_TREE": work_tree})
