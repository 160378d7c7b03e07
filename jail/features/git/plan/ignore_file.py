"""The jail's ignore files. They name the hidden files, so that `git add -A` skips them.

Git reads a global ignore file's paths from the top of whichever repository it is in. So each
repository with a hidden file gets a file of its own, which an `includeIf` chooses.
"""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from jail.features.git.storage import settings
from jail.features.git.storage.setup import name_for
from jail.plan.rules import Rules, ancestors, names_in_jail, within
from jail.protocol.spec import BORROWED_OBJECTS

CHOOSER = f"{BORROWED_OBJECTS}/config"  # The jail's settings include it.
_MOST_POSSIBLE_TOPS = 32  # Directories in which a command may yet run `git init`.

GitDirOf = Callable[[str], str | None]


class Ignored(NamedTuple):
    everywhere: str  # The lines for every repository.
    hidden: tuple[str, ...]  # The host's paths, each in one of `trees`.
    trees: tuple[str, ...]  # The workspace, and then the other directories that the jail writes.
    workspace_in_jail: str

    def files(self, rules: Rules, git_dir_of: GitDirOf) -> dict[str, str]:
        """By their paths in the jail. Each comes before any that names it."""
        if not self.hidden:
            return {}
        git_dir_of, workspace = functools.cache(git_dir_of), self.trees[0]
        files, lines = dict[str, str](), dict[str, str]()  # The lines are by git directory.
        for top, paths in self._by_top(git_dir_of).items():
            git_dir, names = git_dir_of(top) or f"{top}/.git", (p.removeprefix(top) for p in paths)
            lines[git_dir] = lines.get(git_dir, "") + "".join(f"\n{_literal(n)}\n" for n in names)

        def add_files(git_dir: str) -> str:
            stem = f"{BORROWED_OBJECTS}/{name_for(git_dir)}"
            files[f"{stem}.ignore"] = self.everywhere + lines.get(git_dir, "")
            files[f"{stem}.config"] = settings.text([("core.excludesfile", f"{stem}.ignore")])
            return f"{stem}.config"

        def choose(config: str, directory: str, pattern: str = "") -> settings.Settings:
            names = {directory, *names_in_jail(rules, directory)}
            if within(directory, workspace):
                names.add(self.workspace_in_jail + directory.removeprefix(workspace))
            return [
                (f"includeif.gitdir:{_literal(n)}{pattern}.path", config) for n in sorted(names)
            ]

        # The last choice wins. Agents keep checkpoints of the workspace in a git directory
        # elsewhere, and no setting can depend on the work tree, so the workspace's is the default.
        choices = [("include.path", add_files(git_dir_of(workspace) or f"{workspace}/.git"))]
        without_hidden = add_files("")
        for tree in (workspace, *filter(git_dir_of, self.trees[1:])):
            for pattern in ("/**/.git", "/**/.git/modules/", "/**/.git/worktrees/"):
                choices += choose(without_hidden, tree, pattern)
        for git_dir in lines:
            choices += choose(add_files(git_dir), git_dir)
        return files | {CHOOSER: settings.text(choices)}

    def _by_top(self, git_dir_of: GitDirOf) -> dict[str, list[str]]:
        """The hidden paths of each work tree, and of each directory that could become one."""
        below: dict[str, list[str]] = {}
        for path in sorted(set(self.hidden)):
            for top in ancestors(path):
                below.setdefault(top, []).append(path)
                if git_dir_of(top):
                    break
        possible = [top for top in below if not git_dir_of(top) and self.has(top)]
        possible.sort(key=lambda top: (top != self.trees[0], top.count("/")))
        tops = (*possible[:_MOST_POSSIBLE_TOPS], *filter(git_dir_of, below))
        return {top: below[top] for top in tops}

    def has(self, path: str) -> bool:
        return any(within(path, tree) for tree in self.trees)


def _literal(name: str) -> str:
    return re.sub(r"[^\w./-]", lambda match: "?" if match[0] == "\n" else f"\\{match[0]}", name)
