"""The hidden files of a held directory that came while a command ran.

They may be the command's, so the host must not obey them. They may be the user's secrets, so the
jail's copy must not have them. They wait for `jail apply` in STORE/put-away/TIME/: `files` has the
directory, and `path` says where it was.
"""

import os
import stat
import time
from collections.abc import Iterator

from jail.errors import JailError
from jail.features.git.storage import setup
from jail.features.git.storage.held import Held, Waiting, read_file
from jail.features.git.storage.layout import HOST
from jail.features.git.storage.setup import Setup
from jail.linux import atomic
from jail.linux.tree import Tree
from jail.plan.rules import ancestors


class PutAway(Held):
    """The jail has no mount of this copy, and nothing flows into it."""

    def __init__(self, given: Setup, directory: str, path: str) -> None:
        parent, name = os.path.split(path)
        sides = Tree(parent, given.owner), Tree(f"{directory}/files")
        super().__init__(*sides, name, record="", left_out=(), is_hidden=lambda _: True)
        self.path, self._store, self._directory = path, given.store, directory

    def files(self) -> Iterator[tuple[str, os.stat_result]]:
        for path, found in self.copy.walk(self.name):
            if stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode):
                yield path, found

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
    given.flag(setup.WAITING, True)
    target, failed = Tree(f"{directory}/files/{os.path.basename(path)}"), []
    HOST.make_directory(target.top)
    for name in names:
        try:
            _move(source, name, target, f"{directory}/unfinished")
        except OSError as error:  # The others must still go.
            failed.append(f"{name}: {error.strerror}")
    if failed:
        raise JailError(f"its hidden files could not all be put away: {'; '.join(failed)}")


def _move(source: Tree, name: str, target: Tree, unfinished: str) -> None:
    """Its directories stay as private as they were, and `jail apply` can read it."""
    for above in ("", *ancestors(name)):
        target.make_directory(above)
        if found := source.stat(above):
            target.chmod(above, stat.S_IMODE(found.st_mode) | stat.S_IRWXU)
    modes = {each: found.st_mode for each, found in source.walk(name)}
    for each, mode in modes.items():
        if stat.S_ISREG(mode) and not mode & stat.S_IRUSR:
            source.chmod(each, stat.S_IMODE(mode) | stat.S_IRUSR)
    try:  # A command may have the original open, or be in it.
        source.copy(name, HOST, unfinished)
        HOST.rename(unfinished, f"{target.top}/{name}")
    except OSError:  # This needs no room, but only works within a filesystem.
        HOST.rename(f"{source.top}/{name}", f"{target.top}/{name}")
        return
    finally:
        HOST.remove(unfinished)
    for each in (each for each, mode in modes.items() if stat.S_ISDIR(mode)):
        target.chmod(each, stat.S_IMODE(modes[each]) | stat.S_IRWXU)
    source.remove(name)


def all_in(given: Setup) -> list[PutAway]:
    """Those in which a file still waits, the oldest first."""
    top = f"{given.store}/put-away"
    directories = [f"{top}/{name}" for name in sorted(os.listdir(top))] if HOST.stat(top) else []
    paths = ((directory, HOST.read(f"{directory}/path", 8192)) for directory in directories)
    found = (PutAway(given, directory, os.fsdecode(path)) for directory, path in paths if path)
    return [each for each in found if any(each.files())]
