"""Showing the commits that would arrive from a stage. Every line is hostile text."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator

from jail.errors import JailError
from jail.features.git.storage.private import PrivateRepository
from jail.features.git.storage.running import ConfinedGit, Git
from jail.features.git.storage.setup import Setup
from jail.policy import executed

_MOST_COMMITS, _MOST_PATHS, _MOST_LINES = 50, 200, 20_000
_PLAIN = "--no-ext-diff --no-textconv --no-renames --no-color --root --cc"
_ACTIONS = {"A": "added", "D": "deleted"}
Wanted = Callable[[str], bool]  # Whether to show the content of this path.


def arriving(repository: PrivateRepository, tip: str, wanted: Wanted) -> Iterator[str]:
    """They are fetched as `apply` would, but to a place of ours, so these are the very objects."""
    host, private = repository.main_git
    with _temporary(repository.place.setup) as objects:
        host.env |= {
            "GIT_OBJECT_DIRECTORY": objects,
            "GIT_ALTERNATE_OBJECT_DIRECTORIES": f'"{repository.place.path}/objects"',
        }
        if host.missing([tip]):
            host.fetch(private, [tip], may_deepen=False)
        yield from _log(host, [tip, "--not", "--all"], wanted)


def of_new_repository(given: Setup, git_dir: str, wanted: Wanted) -> Iterator[str]:
    return _log(ConfinedGit(given, git_dir, "", "", None, {}), ["--all"], wanted)


@contextlib.contextmanager
def _temporary(given: Setup) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="jail-git.") as top:
        if given.owner:
            os.chown(top, *given.owner)
        yield top


def _log(git: Git, revisions: list[str], wanted: Wanted) -> Iterator[str]:
    commits = git.text("rev-list", *revisions, "--").split()
    for commit in commits[:_MOST_COMMITS]:
        show = ("-c", "core.bigfilethreshold=1m", "show", *_PLAIN.split(), commit)
        listed = git.text(
            *show, "-z", "--name-status", "--format=%h %<(72,trunc)%s%x00%an <%ae>%x00"
        )
        subject, author, rest = listed.split("\0", 2)
        yield f"commit {subject.rstrip()}  ({author[:100]})"
        files = re.findall(r"([A-Z])[A-Z]*\0([^\0]+)\0", rest)
        for letter, path in files[:_MOST_PATHS]:
            note = "  (THE HOST WOULD EXECUTE THIS)" if executed.matches(path) else ""
            yield f"  {_ACTIONS.get(letter, 'changed'):<8}{path}{note}"
        if len(files) > _MOST_PATHS:
            yield f"  and {len(files) - _MOST_PATHS} more files"
        if paths := [f":(literal){path}" for _, path in files[:_MOST_PATHS] if wanted(path)]:
            try:
                lines = git.text(*show, "--format=", "--", *paths).split("\n")[:-1]
            except JailError as error:  # As in a partial clone.
                lines = [f"Cannot show its content: {error}"]
            yield from (f"    {line}" for line in lines[:_MOST_LINES])
            if len(lines) > _MOST_LINES:
                yield f"    and {len(lines) - _MOST_LINES} more lines"
    if len(commits) > _MOST_COMMITS:
        yield f"and {len(commits) - _MOST_COMMITS} earlier commits"
