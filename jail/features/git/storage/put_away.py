"""The hidden files of a held directory that came while a command ran.

They may be the command's, so the host must not obey them. They may be the user's secrets, so the
jail's copy must not have them. They wait for `jail apply` in STORE/put-away/TIME/: `files` has the
directory, and `path` says where it was.
"""

import os
import stat
import time
from collections.abc import Iterator

from jail.features.git.storage.held import Held, Waiting, read_file
from jail.features.git.storage.layout import HOST
from jail.features.git.storage.setup import Setup
from jail.linux import atomic
from jail.linux.tree import Tree


class PutAway(Held):
    """The jail has no mount of this copy, and nothing flows into it."""

    def __init__(self, given: Setup, directory: str, path: str) -> None:
        parent, name = os.path.split(path)
        sides = Tree(parent, given.owner), Tree(f"{directory}/files")
        super().__init__(*sides, name, record="", left_out=(), is_hidden=lambda _: True)
        self._store, self._directory = given.store, directory

    def files(self) -> Iterator[tuple[str, os.stat_result]]:
        return (each for each in self.copy.walk(self.name) if not stat.S_ISDIR(each[1].st_mode))

    def waiting(self) -> Iterator[Waiting]:
        for path, found in sorted(self.files()):
            version = read_file(self.copy, path, found).version
            yield Waiting(path, found, version, is_conflict=bool(self.host.stat(path)))

    def send(self, change: Waiting) -> None:
        super().send(change)
        self.copy.remove(change.path)
        if not any(self.files()):
            HOST.remove(self._directory)

    def discard(self) -> None:
        """They stay beside the archives of the other files, until `jail prune`."""
        os.makedirs(originals := f"{self._store}/originals", 0o700, exist_ok=True)
        os.rename(self._directory, f"{originals}/hidden-{os.path.basename(self._directory)}")


def put(given: Setup, path: str, source: Tree, names: list[str]) -> None:
    """Move these out of `source`, which was the directory at `path`."""
    os.makedirs(top := f"{given.store}/put-away", 0o700, exist_ok=True)
    directory = f"{top}/{time.time_ns()}"
    atomic.write(f"{directory}/path", os.fsencode(path))
    errors = []
    for name in names:
        try:
            _move(source, name, f"{directory}/files/{os.path.basename(path)}/{name}")
        except OSError as error:  # The others must still go.
            errors.append(error)
    if errors:
        raise errors[0]


def _move(source: Tree, name: str, target: str) -> None:
    """By a copy, since a command may have the file open."""
    for each, found in source.walk(name):
        if stat.S_ISREG(found.st_mode) and not found.st_mode & stat.S_IRUSR:
            source.chmod(each, stat.S_IMODE(found.st_mode) | stat.S_IRUSR)
    source.copy(name, HOST, target)
    source.remove(name)


def all_in(given: Setup) -> list[PutAway]:
    """The oldest first."""
    top = f"{given.store}/put-away"
    directories = [f"{top}/{name}" for name in sorted(os.listdir(top))] if HOST.stat(top) else []
    paths = ((directory, HOST.read(f"{directory}/path", 8192)) for directory in directories)
    return [PutAway(given, directory, os.fsdecode(path)) for directory, path in paths if path]
