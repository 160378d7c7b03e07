"""Judging a new content for a repository's config, with what the host knows of that repository."""

import os
from collections.abc import Container

from jail.features.git import storage as git_state
from jail.features.git.owner import edits
from jail.features.git.owner.edits import Author, Setting
from jail.features.git.plan import config as git_config
from jail.plan import programs

MOST_BYTES = 1 << 18


def judge(config: str, old: bytes, new: bytes, own_remotes: Container[Setting] = ()) -> edits.Edit:
    """`own_remotes` are the URLs that the same jail has added. Raises edits.Refused."""
    if max(len(old), len(new)) > MOST_BYTES:
        raise edits.Refused(f"it is over {MOST_BYTES >> 10} KB")
    draft = programs.outside_a_plan()
    host, reader = draft.host, git_config.Reader(draft)
    before, after = reader.parse_whole(old), reader.parse_whole(new)
    if before is None or after is None:
        raise edits.Refused("the host's git could not read it")

    def author(entry: Setting) -> Author:
        if entry in own_remotes:
            return Author.THIS_JAIL
        return Author.EARLIER_JAIL if git_state.knows_remote(host, main, *entry) else Author.USER

    main = _main_config(config)
    files = [*git_config.outer_files(host, reader.program), main, config]
    elsewhere = [(s.key, s.value) for s in reader.settings(files) if s.file != config]
    edit = edits.judge(before, after, elsewhere, author)
    if edit.new_remotes and config != main:
        raise edits.Refused(f"{edit.new_remotes[0][0]} belongs in the repository's own config")
    edits.check_lines(os.fsdecode(old), os.fsdecode(new))
    return edit


def _main_config(config: str) -> str:
    """It differs for a `config.worktree`."""
    git_dir = os.path.dirname(config)
    container = os.path.dirname(git_dir)
    if os.path.basename(container) == "worktrees" and config.endswith(".worktree"):
        git_dir = os.path.dirname(container)
    return f"{git_dir}/config"
