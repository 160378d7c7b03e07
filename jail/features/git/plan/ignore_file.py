"""The jail's ignore files. They name the hidden files, so that `git add -A` skips them.

Git reads a global ignore file's paths from the top of whichever work tree it is in. So each
repository with a hidden file gets a file of its own, which an `includeIf` chooses. That can only
ask for the git directory. One whose work tree jail does not know gets no list, since the list of
another work tree would make git skip files that are not hidden.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from jail.features.git.storage import settings
from jail.features.git.storage.setup import name_for
from jail.plan.rules import ancestors, within
from jail.protocol.spec import GIT_FILES

_MOST_POSSIBLE_TOPS = 32  # Directories in which a command may yet run `git init`.


def chooser(number: int) -> str:
    """The jail's settings include it after the one that names `Ignored.global_texts[number]`."""
    return f"{GIT_FILES}/{number}.config"


class Ignored(NamedTuple):
    """All paths are the host's."""

    global_texts: tuple[str, ...]  # Of the user's ignore files. `includeIf` can name several.
    trees: tuple[str, ...]  # The workspace, and then the other directories that the jail writes.
    hidden: tuple[str, ...]  # Each is in one of `trees`.
    git_dirs: dict[str, str]  # By work tree.

    def has(self, path: str) -> bool:
        return any(within(path, tree) for tree in self.trees)

    def by_directory(self) -> dict[str, list[str]]:
        """Each directory above a hidden path, with all those that are below it."""
        below: dict[str, list[str]] = {}
        for path in sorted(set(self.hidden)):
            for directory in ancestors(path):
                below.setdefault(directory, []).append(path)
        return below

    def lines(self) -> dict[str, str]:
        """By git directory, for each work tree and for the outermost that `git init` could make."""
        below, lines = self.by_directory(), dict[str, str]()
        possible = [top for top in below if top not in self.git_dirs and self.has(top)]
        possible.sort(key=lambda top: (top != self.trees[0], top.count("/")))
        for top in (*possible[:_MOST_POSSIBLE_TOPS], *(t for t in below if t in self.git_dirs)):
            git_dir = self.git_dirs.get(top, f"{top}/.git")  # A copied worktree shares its own.
            names = (settings.literal(path.removeprefix(top)) for path in below[top])
            lines[git_dir] = lines.get(git_dir, "") + "".join(f"\n{name}\n" for name in names)
        return lines

    def files(self, in_jail: Callable[[str], Iterable[str]]) -> dict[str, str]:
        """By their paths in the jail. Each comes before any that names it.

        They name a git directory only as `in_jail` does. Its path on the host could tell a command
        where a link of the host's leads.
        """
        files, lines = dict[str, str](), self.lines()
        names = {git_dir: found for git_dir in lines if (found := list(in_jail(git_dir)))}
        for number, text in enumerate(self.global_texts) if names else ():
            choices = []
            for git_dir in names:
                stem = f"{GIT_FILES}/{name_for(number, names[git_dir])}"
                files[f"{stem}.ignore"] = text + lines[git_dir]
                files[f"{stem}.config"] = settings.text([("core.excludesfile", f"{stem}.ignore")])
                choices += settings.only_in(names[git_dir], f"{stem}.config")
            files[chooser(number)] = settings.text(choices)
        return files
