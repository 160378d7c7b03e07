"""Telling the user's own history from a jail's. A held file from the former needs no review.

A version is the user's if a commit that did not come from a jail has made it, on a local branch,
a detached HEAD or a stash. Remote-tracking refs and tags do not count, as a jail may push to them.

The user's rebase turns a jail's commit into one of the user's, and the user's next commit has what
a jail put in the index. So jail notes the versions that come from a jail too, not only the commits.
"""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jail.features.git.storage import layout, notes, refs
from jail.features.git.storage.layout import HOST, Place
from jail.features.git.storage.objects import object_id
from jail.features.git.storage.running import Git
from jail.plan.rules import within
from jail.policy import executed

_LOG = "log --raw -z -c --root --full-history --no-abbrev --no-renames --format=%H"
_COMMIT_OR_CHANGE = r"(\w+)\0|:(?:\d{6} )*(\d{6}) (?:\w+ )+(\w+) [A-Z]+\0([^\0]+)\0"
_LARGEST = 1 << 26


class Version(NamedTuple):
    """Of a file, as git has it. A deletion has zeros for its mode and blob."""

    mode: str
    blob: str
    path: str  # From the top of a work tree.


class History:
    def __init__(
        self,
        place: Place,
        id_length: int,
        other_tips: Iterable[str],
        hook_directories: Iterable[str],
    ) -> None:
        """`other_tips` are the host's stashes and detached HEADs, by their ids."""
        self._state_dir, self._zeros = place.setup.state_dir, "0" * id_length
        self._repository = layout.common_dir_of(place.path)
        dropped = f"--glob={refs.DROPPED_STASHES}"
        self._users_tips = ["--ignore-missing", "--branches", dropped, *other_tips]
        # Versions are noted in these, whether or not this jail holds them, since a later one may.
        self._directories = {*executed.HELD, *hook_directories}

    # Call these two before the host's git has a ref or an index entry with what came from a jail.

    def note_commits(self, git: Git, tips: Iterable[str]) -> None:
        if not (names := "".join(f"{tip}\n" for tip in tips)):
            return
        new = ("--ignore-missing", "--stdin", "--not", *self._users_tips)
        if commits := git.text("rev-list", *new, input=names).split():
            logged = _logged(git, new, self._directories, names)
            self.note_versions(git, (version for _, version in logged))
            notes.remember_commits(self._state_dir, self._repository, commits)

    def note_versions(self, git: Git, versions: Iterable[Version]) -> None:
        """Not those that are the user's already, as after a `git switch` in the jail."""
        if followed := {version for version in versions if self._is_followed(version.path)}:
            for _, blob, path in followed - self._users_own(git, self._directories):
                notes.remember_version(self._state_dir, self._repository, path, blob)

    # What needs no review. `name` is a path from the top of the work tree that `git` is in.

    def is_users(self, git: Git, name: str, content: bytes, mode: int) -> bool:
        version = self._version(name, content, mode)
        return self._is_followed(name) and version in self._users_own(git, [name])

    def may_delete(self, git: Git, name: str, path: str) -> bool:
        """If HEAD lacks the file, no jail's commit has deleted it, and git can give it back."""
        is_in_head = git.attempt("rev-parse", "-q", "--verify", f"HEAD:{name}")
        if is_in_head or not self._is_followed(name) or self._is_noted(name, self._zeros):
            return False
        if not (found := HOST.stat(path)):
            return False
        is_link = stat.S_ISLNK(found.st_mode)
        content = os.fsencode(HOST.link(path)) if is_link else HOST.read(path, _LARGEST)
        if content is None:
            return False
        version = self._version(name, content, found.st_mode)
        if self._is_noted(name, version.blob):
            return version in self._in_users_commits(git, [name])
        # It was the user's before, so it will do that a jail's rebase has kept it.
        return any(each == version for _, each in _logged(git, self._users_tips, [name]))

    def _version(self, name: str, content: bytes, mode: int) -> Version:
        kind = "120000" if stat.S_ISLNK(mode) else "100755" if mode & stat.S_IXUSR else "100644"
        return Version(kind, object_id(b"blob", content, self._zeros), name)

    def _in_users_commits(self, git: Git, names: Iterable[str]) -> set[Version]:
        of_jails = notes.known_commits(self._state_dir, self._repository)
        logged = _logged(git, self._users_tips, names)
        return {version for commit, version in logged if commit not in of_jails}

    def _users_own(self, git: Git, names: Iterable[str]) -> set[Version]:
        committed = self._in_users_commits(git, names)
        return {version for version in committed if not self._is_noted(version.path, version.blob)}

    def _is_followed(self, name: str) -> bool:
        """No version of another file is noted, as in a repository inside a held directory."""
        return any(within(name, directory) for directory in self._directories)

    def _is_noted(self, name: str, blob: str) -> bool:
        return notes.knows_version(self._state_dir, self._repository, name, blob)


def _logged(
    git: Git, revisions: Iterable[str], names: Iterable[str], input: str = ""
) -> Iterator[tuple[str, Version]]:
    """Each version at or below one of `names`, with the commit that made it."""
    paths, commit = (f":(literal){name}" for name in names), ""
    raw = git.text(*_LOG.split(), *revisions, "--", *paths, input=input)
    for next_commit, *change in re.findall(_COMMIT_OR_CHANGE, raw):
        if next_commit:
            commit = next_commit
        else:
            yield commit, Version(*change)
