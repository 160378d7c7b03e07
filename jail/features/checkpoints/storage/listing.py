"""Which of a work tree's files git does not ignore. Git says, also where there is no repository."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jail.features.git.storage import hosts_own
from jail.features.git.storage.running import Git, GitError
from jail.features.git.storage.setup import Setup
from jail.linux.tree import Tree
from jail.plan.rules import ancestors

DEEPEST, LONGEST = 190, 3000  # Directories and bytes. `undo` must fit each path in a stage.
_OTHERS = ("ls-files", "-z", "--others", "--exclude-standard")


class Listing(NamedTuple):
    """Paths from the workspace. A repository inside this work tree has a listing of its own."""

    files: list[str]
    ignored: list[str]  # Files, and whole directories.


def of(given: Setup, top: str) -> Listing:
    names, ignored = _ask(given, top) if given.git else (_walk(top), [])
    prefix = f"{top}/".removeprefix(f"{given.workspace}/")
    files = dict.fromkeys(prefix + name for name in names if not name.endswith("/"))
    return Listing(list(files), [prefix + name.removesuffix("/") for name in ignored])


def is_too_deep(path: str) -> bool:
    return path.count("/") >= DEEPEST or len(os.fsencode(path)) > LONGEST


def ignored_among(given: Setup, paths: Iterable[str]) -> Iterator[str]:
    """Those of these existing paths that git ignores, or that it fails to tell of."""
    tree, by_top = Tree(given.workspace), dict[str, list[str]]()
    is_top = functools.cache(lambda directory: bool(tree.stat(f"{directory}/.git")))
    for path in paths if given.git else ():
        prefix = next((f"{each}/" for each in ancestors(path) if is_top(each)), "")
        by_top.setdefault(prefix, []).append(path.removeprefix(prefix))
    for prefix, names in by_top.items():
        top = f"{given.workspace}/{prefix}".removesuffix("/")
        with contextlib.suppress(GitError), _git_for(given, top) as git:
            matched = git.ignored(names)
            names = list(matched and matched.difference(git.text("ls-files", "-z").split("\0")))
        yield from (prefix + name for name in names)


@contextlib.contextmanager
def _git_for(given: Setup, top: str) -> Iterator[Git]:
    around = next((path for path in (top, *ancestors(top)) if os.path.lexists(f"{path}/.git")), top)
    git = hosts_own.git_in(given, around, top)
    # A repository above may ignore the whole workspace.
    if git and (around == top or git(*_OTHERS, "--cached")):
        yield git
        return
    import tempfile

    with tempfile.TemporaryDirectory(prefix="jail-git.") as empty:
        os.chmod(empty, 0o755)  # For --user.
        Tree(empty).write("HEAD", b"ref: refs/heads/main\n")
        for name in ("objects", "refs"):
            os.mkdir(f"{empty}/{name}")
        yield Git(given, top, {"GIT_DIR": empty, "GIT_WORK_TREE": top})


def _ask(given: Setup, top: str) -> tuple[list[str], list[str]]:
    with _git_for(given, top) as git:
        names = git.text(*_OTHERS, "--cached")
        ignored = git.text(*_OTHERS, "--ignored", "--directory")
    listed = ignored.split("\0")[:-1]
    # Git also lists a directory that no rule ignores, beside its files, if those are all ignored.
    above = {f"{each}/" for path in listed for each in ancestors(path.removesuffix("/"))}
    return names.split("\0")[:-1], [path for path in listed if path not in above]


def _walk(top: str) -> list[str]:
    return [path for path, _ in Tree(top).walk("") if path and ".git" not in path.split("/")]
