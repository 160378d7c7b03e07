"""The jail's ignore files. They name the hidden files, so that `git add -A` skips them.

Git reads a global ignore file's paths from the top of whichever repository it is in. So each
repository with a hidden file gets a file of its own, which an `includeIf` chooses.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from jail.features.git.storage import settings
from jail.features.git.storage.setup import name_for
from jail.plan.rules import ancestors, within
from jail.protocol.spec import BORROWED_OBJECTS

CHOOSER = f"{BORROWED_OBJECTS}/config"  # The jail's settings include it.
_MOST_POSSIBLE_TOPS = 32  # Directories in which a command may yet run `git init`.


class Ignored(NamedTuple):
    everywhere: str  # The lines for every repository.
    hidden: tuple[str, ...]  # The host's paths.
    workspace: str
    mounts: tuple[tuple[str, str], ...]  # A directory of the host's, and its name in the jail.

    def files(self, git_dir_of: Callable[[str], str | None]) -> dict[str, str]:
        """By their paths in the jail. Each comes before any that names it."""
        git_dirs: dict[str, str | None] = {}
        below: dict[str, list[str]] = {}
        for path in sorted(set(self.hidden)):
            for top in (each for each in ancestors(path) if within(each, self.workspace)):
                below.setdefault(top, []).append(path)
                if top not in git_dirs:
                    git_dirs[top] = git_dir_of(top)
                if git_dirs[top]:
                    break
        possible = sorted((top for top in below if not git_dirs[top]), key=len)
        files, choices = {}, settings.Settings()
        for top in (*possible[:_MOST_POSSIBLE_TOPS], *filter(git_dirs.get, below)):
            stem = f"{BORROWED_OBJECTS}/{name_for(top)}"
            lines = (f"\n{_literal(path.removeprefix(top))}\n" for path in below[top])
            files[f"{stem}.ignore"] = self.everywhere + "".join(lines)
            files[f"{stem}.config"] = settings.text([("core.excludesfile", f"{stem}.ignore")])
            names = self._in_jail(git_dirs[top] or f"{top}/.git")
            choices += ((f"includeif.gitdir:{_literal(n)}.path", f"{stem}.config") for n in names)
        return files | {CHOOSER: settings.text(choices)} if files else {}

    def _in_jail(self, path: str) -> list[str]:
        moved = (new + path.removeprefix(old) for old, new in self.mounts if within(path, old))
        return sorted({path, *moved})


def _literal(name: str) -> str:
    return re.sub(r"[^\w./-]", lambda match: "?" if match[0] == "\n" else f"\\{match[0]}", name)
