"""Where a repository's parts lie, on the host and in the store."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from jail.features.git.storage.setup import Setup, name_for
from jail.linux.tree import Tree
from jail.plan.rules import within
from jail.policy.executed import SETTINGS_FILES
from jail.protocol.spec import GIT_FILES

ALTERNATES = "objects/info/alternates"
OBEYED = (*SETTINGS_FILES, "commondir", "hooks")  # By these, git can run a program.


class _Host(Tree):
    def stat(self, path: str) -> os.stat_result | None:
        """A command can shut any directory, and that must not end its jail."""
        with contextlib.suppress(PermissionError):
            return super().stat(path)
        return None


HOST = _Host("")  # Takes absolute paths, and follows no link in them.


def pointer(file: str, prefix: bytes = b"", tree: Tree = HOST) -> str | None:
    """What a `.git` or `gitdir` file names, as it is written."""
    text = tree.read(file, 8192) or b""
    is_pointer = text.strip() and text.startswith(prefix) and b"\0" not in text
    return os.fsdecode(text.removeprefix(prefix).rstrip(b"\r\n")) if is_pointer else None


def git_dir_of(work_tree: str) -> str | None:
    """For a `.git` that is the user's, so links are followed."""
    dot_git = os.path.realpath(f"{work_tree}/.git")
    named = dot_git if os.path.isdir(dot_git) else pointer(dot_git, b"gitdir: ")
    git_dir = named and os.path.realpath(os.path.join(work_tree, named))
    return git_dir if git_dir and os.path.lexists(f"{git_dir}/HEAD") else None


def common_dir_of(git_dir: str) -> str:
    """From the path alone, as a `commondir` file could lead anywhere."""
    container = os.path.dirname(git_dir)
    return os.path.dirname(container) if os.path.basename(container) == "worktrees" else git_dir


def by_repository(git_dirs: Mapping[str, str]) -> dict[str, list[str]]:
    """The work trees of each common directory. `git_dirs` has the git directory of each."""
    tops: dict[str, list[str]] = {}
    for top, git_dir in git_dirs.items():
        tops.setdefault(common_dir_of(git_dir), []).append(top)
    return tops


def may_be_covered(common: str, work_trees: Iterable[str], workspace: str) -> bool:
    """A private repository would also cover those of its `work_trees` that lie inside it."""
    return not within(workspace, common) and not all(within(top, common) for top in work_trees)


def linked_git_dirs(common: str) -> list[str]:
    """Those of a repository's linked worktrees."""
    try:
        paths = [f"{common}/worktrees/{name}" for name in sorted(os.listdir(f"{common}/worktrees"))]
    except OSError:
        return []
    return [path for path in paths if os.path.exists(f"{path}/HEAD")]


def give_one_name(tree: Tree, path: str) -> None:
    """Replace a file that has hard links by a copy. A jail may be able to write another name."""
    found = tree.stat(path)
    if found and found.st_nlink > 1 and (content := tree.read(path, 1 << 26)) is not None:
        tree.write(path, content, found.st_mode)


def module_git_dirs(git_dir: str) -> Iterator[str]:
    """Those of its submodules at any depth, also of one that is not checked out."""
    pending = [f"{git_dir}/modules"]
    for path in pending:
        if os.path.lexists(f"{path}/HEAD") and os.path.isdir(f"{path}/objects"):
            yield path
            pending.append(f"{path}/modules")
            continue
        with contextlib.suppress(OSError), os.scandir(path) as entries:
            pending += (entry.path for entry in entries if entry.is_dir(follow_symlinks=False))


class Place(NamedTuple):
    """A git directory of the host. Those of submodules and worktrees lie below a `root`."""

    setup: Setup
    root: str
    path: str

    @property
    def relative(self) -> str:
        return self.path.removeprefix(self.root).lstrip("/")

    @property
    def stored_root(self) -> str:
        return f"{self.setup.store}/git/{self.setup.name_in_store(self.root)}"

    @property
    def parked_root(self) -> str:
        """For a repository that was taken from a running command, until the last jail ends.

        It gets here by a rename, which keeps open files. The store may be on another file system.
        """
        return f"{self.root}/jail-{name_for(self.setup.store)}"

    @property
    def private_root(self) -> str:
        stored = self.stored_root
        is_parked = not os.path.lexists(stored) and HOST.kind(self.parked_root) == "directory"
        return self.parked_root if is_parked else stored

    @property
    def host(self) -> Tree:
        return Tree(self.path, self.setup.owner)

    @property
    def private(self) -> Tree:
        return Tree(self.private_root, self.setup.owner).below(self.relative)

    @property
    def records(self) -> str:
        """The directory of what jail knows about it, which no jail sees."""
        return f"{self.setup.store}/records/{self.setup.name_in_store(self.root, self.path)}"

    @property
    def moved_mark(self) -> str:
        """A file in a stage's store, which says that the stage has moved this worktree."""
        return f"{self.records}/moved"

    @property
    def borrowed(self) -> str:
        """The directory in which a jail has the host's `objects` and `lfs/objects`."""
        return f"{GIT_FILES}/{self.setup.name_in_store(self.path)}"
