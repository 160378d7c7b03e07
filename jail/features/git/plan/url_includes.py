"""The includes under a `hasconfig:` condition, for repositories where the jail's git cannot judge.

It cannot if the URL that meets the condition is hidden, or meets it only by its login. So each such
include has a second way in: a file that names those git directories, and that the owner rewrites
as the user changes their remotes.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from jail.features.git.storage import settings
from jail.protocol.spec import GIT_FILES


class UrlInclude(NamedTuple):
    condition: str  # As the user wrote it.
    file: str  # In the jail.
    repositories: tuple[str, ...]  # The granted ones that meet it unseen, at the launch.


class UrlIncludes(dict[str, UrlInclude]):
    """By the jail's file that names the git directories."""

    def add(self, include: UrlInclude) -> str:
        self[chooser := f"{GIT_FILES}/{len(self)}.where"] = include
        return chooser

    def files(
        self, in_jail: Callable[[str], Iterable[str]], met: Mapping[str, Collection[str]]
    ) -> dict[str, str]:
        """`met` has, for each private repository, the conditions that it now meets unseen."""
        files = {}
        for chooser, (condition, file, planned) in self.items():
            chosen = {*planned} - met.keys() | {each for each in met if condition in met[each]}
            names = (settings.literal(name) for each in sorted(chosen) for name in in_jail(each))
            patterns = (each for name in names for each in (name, f"{name}/worktrees/*"))
            files[chooser] = settings.text((f"includeif.gitdir:{p}.path", file) for p in patterns)
        return files
