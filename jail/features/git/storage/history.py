"""Telling the user's own history from a jail's. A held file from the former needs no review.

The user's own history is that of the local branches, HEAD and stashes, less the versions that came
from a jail. Remote-tracking refs and tags do not count, since a jail may push to them.
Each version is noted as the jail's before the host's git has a ref or an index entry with it.
"""

import os
import re
import stat
from collections.abc import Iterable
from typing import NamedTuple

from jail.features.git.storage import layout, notes, refs, vetted
from jail.features.git.storage.layout import HOST, Place
from jail.features.git.storage.objects import object_id
from jail.features.git.storage.running import Git
from jail.plan.rules import within
from jail.policy import executed

_LOG = "log --raw -z -c --root --full-history --no-abbrev --no-renames --format= --ignore-missing"
_MODE_ID_AND_PATH = r":(?:\d{6} )*(\d{6}) (?:\w+ )+(\w+) [A-Z]+\0([^\0]+)"
_USERS_REFS = ("--branches", "HEAD", "refs/stash", f"--glob={refs.DROPPED_STASHES}")
_LARGEST = 1 << 26


class Version(NamedTuple):
    """Of a file, as git has it. A deletion has zeros for its mode and blob."""

    mode: str
    blob: str
    path: str  # From the top of a work tree.

    def deleted(self) -> "Version":
        return Version("000000", "0" * len(self.blob), self.path)


class History:
    def __init__(
        self, place: Place, id_length: int, work_trees: Iterable[str], hook_paths: list[str]
    ) -> None:
        """`hook_paths` are the values of `core.hooksPath`."""
        self._state_dir, self._held = place.setup.state_dir, place.setup.held
        self._repository, self._zeros = layout.common_dir_of(place.path), "0" * id_length
        self._tops = list(work_trees)
        # Versions are noted in these, whether or not this jail holds them, since a later one may.
        self._directories = set(executed.HELD)
        for top in self._tops:
            hooks = (os.path.join(top, os.path.expanduser(path)) for path in hook_paths)
            inside = (path for path in map(os.path.realpath, hooks) if path.startswith(f"{top}/"))
            self._directories.update(path[len(top) + 1 :] for path in inside)

    # What comes from a jail

    def note_commits(self, git: Git, tips: Iterable[str]) -> None:
        if names := "".join(f"{tip}\n" for tip in tips):
            revisions = ("--stdin", "--not", *_USERS_REFS)
            self.note(git, _logged(git, revisions, self._directories, names))

    def note(self, git: Git, versions: Iterable[Version]) -> None:
        if not (versions := [each for each in versions if self._is_followed(each.path)]):
            return
        users = self._users_own(git, self._directories)
        tracked = {each.path for each in users}
        for version in versions:
            on_host = self._on_host(version.path)
            if version == version.deleted() or not (version in users or version in on_host):
                self._remember(version)
            if version.path not in tracked and any(version.blob == v.blob for v in on_host):
                # Or a jail could delete an untracked file by committing it and switching back.
                self._remember(version.deleted())

    def _on_host(self, name: str) -> list[Version]:
        """What the user has in a held directory is theirs, though a jail stashes or commits it.

        Not so in a directory that is not on record: it has just come, and may be the command's.
        """
        vetted_ones = list(filter(vetted.Record(self._state_dir).has, self._held))
        paths = (f"{top}/{name}" for top in self._tops)
        held = (path for path in paths if any(within(path, each) for each in vetted_ones))
        return list(filter(None, (self._version_at(path, name) for path in held)))

    def _remember(self, version: Version) -> None:
        notes.remember_version(self._state_dir, self._repository, version.path, version.blob)

    # What needs no review. `name` is a path from the top of the work tree that `git` is in.

    def has_version(self, git: Git, name: str, content: bytes, mode: int) -> bool:
        return self._version(name, content, mode) in self._users_own(git, [name])

    def may_delete(self, git: Git, name: str, path: str) -> bool:
        """If HEAD lacks the file for no jail's doing, and git can give the user's version back."""
        present = self._version_at(path, name)
        if not present or not self._is_followed(name) or self._is_jails(present.deleted()):
            return False
        is_in_head = git.attempt("rev-parse", "-q", "--verify", f"HEAD:{name}")
        return not is_in_head and present.blob in {
            v.blob for v in _logged(git, _USERS_REFS, [name])
        }

    def _users_own(self, git: Git, names: Iterable[str]) -> set[Version]:
        logged = _logged(git, _USERS_REFS, filter(self._is_followed, names))
        return {version for version in logged if not self._is_jails(version)}

    def _is_followed(self, name: str) -> bool:
        """Of any other file, as in a repository inside a held directory, nothing is noted."""
        return any(within(name, directory) for directory in self._directories)

    def _is_jails(self, version: Version) -> bool:
        return notes.knows_version(self._state_dir, self._repository, version.path, version.blob)

    def _version_at(self, path: str, name: str) -> Version | None:
        found = HOST.stat(path)
        is_link = found and stat.S_ISLNK(found.st_mode)
        content = os.fsencode(HOST.link(path)) if is_link else HOST.read(path, _LARGEST)
        return (
            self._version(name, content, found.st_mode) if found and content is not None else None
        )

    def _version(self, name: str, content: bytes, mode: int) -> Version:
        kind = "120000" if stat.S_ISLNK(mode) else "100755" if mode & stat.S_IXUSR else "100644"
        return Version(kind, object_id(b"blob", content, self._zeros), name)


def _logged(
    git: Git, revisions: Iterable[str], names: Iterable[str], input: str = ""
) -> set[Version]:
    """Each version that a commit gave to a file at or below one of `names`."""
    if not (paths := [f":(literal){name}" for name in names]):
        return set()
    raw = git.text(*_LOG.split(), *revisions, "--", *paths, input=input)
    return {Version(*found) for found in re.findall(_MODE_ID_AND_PATH, raw)}
