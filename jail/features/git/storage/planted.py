"""Links in a git directory that a jail could write directly, as it can a bare repository.

Git follows them when it writes a ref, a log or an index, and would so change any file for jail.
"""

import contextlib
import os
import re
from collections.abc import Iterator

from jail.errors import JailError
from jail.features.git.storage import layout
from jail.features.git.storage.layout import Place
from jail.features.git.storage.running import Git, as_the_user
from jail.features.git.storage.setup import Setup
from jail.plan import programs
from jail.plan.rules import ancestors, within

# Jail's git writes none of these. Each submodule is checked as a repository of its own.
_UNWRITTEN = (
    r"(worktrees/[^/]+/)?(description|hooks|modules|lfs|rr-cache|info/exclude|info/attributes)"
)
_WRITTEN = ("objects", "refs", "reftable", "logs", "worktrees")


def is_exposed(path: str) -> bool:
    """Whether it lies in no `.git`, in place of which every jail gets a private repository."""
    return ".git" not in path.split("/")


def refuse_links(place: Place) -> None:
    """Raises JailError. `lending` decides on a link at `objects`."""
    if is_exposed(place.path) and (link := next(_links_in(place.path), None)):
        raise JailError(f"git would follow the link {link}, which a jail may have made")


def _links_in(git_dir: str) -> Iterator[str]:
    yield from (link for link in (git_dir, *ancestors(git_dir)) if os.path.islink(link))
    pending = [git_dir]
    for directory in pending:
        with contextlib.suppress(FileNotFoundError), os.scandir(directory) as entries:
            for entry in entries:
                name = entry.path.removeprefix(f"{git_dir}/")
                if name == "objects" or re.fullmatch(_UNWRITTEN, name):
                    continue
                if entry.is_symlink():
                    yield entry.path
                elif entry.is_dir():
                    pending.append(entry.path)


def git_to_write(given: Setup, git_dir: str, directory: str, work_tree: str = ".") -> Git:
    """The host's git, for commands that change `git_dir`."""
    kind = _FencedGit if is_exposed(git_dir) else Git
    return kind(given, directory, {"GIT_DIR": git_dir, "GIT_WORK_TREE": work_tree})


class _FencedGit(Git):
    """It can write only the repository, since another jail may plant a link after any check."""

    def _sandbox(self) -> list[str]:
        given, common = self._setup, layout.common_dir_of(self.env["GIT_DIR"])
        if not (bwrap := given.bwrap or programs.host_program("bwrap")):
            raise JailError(f"jail needs bubblewrap to change {common}")
        words = [bwrap, "--ro-bind", "/", "/", "--dev", "/dev"]
        words += ["--ro-bind-try", "/dev/shm", "/dev/shm", "--bind", common, common]
        with os.scandir(common) as entries:
            for entry in entries:
                is_other = entry.is_dir() and entry.name not in _WRITTEN
                if (is_other or entry.name == "config") and not entry.is_symlink():
                    words += ["--ro-bind-try", entry.path, entry.path]
        if own := self.env.get("GIT_OBJECT_DIRECTORY"):
            words += ["--bind", own, own]
        elif given.may_write(objects := os.path.realpath(f"{common}/objects")):
            words += [] if within(objects, common) else ["--bind", objects, objects]
        return [*words, *as_the_user(given)]
