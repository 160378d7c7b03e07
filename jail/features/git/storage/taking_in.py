"""Moving files that a command may have made from the host into a held directory's copy."""

import itertools
import os
import stat
import time
from collections.abc import Iterable

from jail.features.git.storage import vetting
from jail.features.git.storage.held import Held
from jail.features.git.storage.layout import HOST
from jail.features.git.storage.setup import Setup
from jail.linux import content
from jail.linux.tree import Tree, version_of


def copy_in(held: Held, source: str, names: Iterable[str]) -> None:
    """A file takes the place of the copy's, and a directory is merged with it."""
    held.copy.make_directory(held.name)
    for name in names:
        for each, found in Tree(source).walk(name):
            target = f"{held.name}/{each}"
            if not stat.S_ISDIR(found.st_mode) or held.copy.kind(target) != "directory":
                held.copy.remove(target)
        HOST.copy(f"{source}/{name}", held.copy, f"{held.name}/{name}")


def make_way(held: Held, source: str) -> None:
    """Rename each waiting edit that a file of `source` would replace."""
    for change in list(held.waiting()):
        if change.found and HOST.stat(source + change.path.removeprefix(held.name)):
            vetting.set_aside(f"{held.copy.top}/{change.path}")


def keep_original(given: Setup, name: str, source: str, names: list[str]) -> str:
    """The files may be the user's, and a command can destroy the copy. Returns the archive's path.

    An archive, because no program obeys what is in one. It lacks sparse files, which could be huge.
    """
    import tarfile

    os.makedirs(directory := f"{given.store}/originals", 0o700, exist_ok=True)
    tree, path = Tree(source), f"{directory}/{name.lstrip('.')}-{time.time_ns()}.tar"
    with tarfile.open(path, "x") as archive:
        for each, found in itertools.chain.from_iterable(map(tree.walk, names)):
            member = tarfile.TarInfo(os.path.join(name, each))
            member.mode, member.mtime = found.st_mode & 0o777, int(found.st_mtime)
            if stat.S_ISDIR(found.st_mode):
                member.type = tarfile.DIRTYPE
                archive.addfile(member)
            elif stat.S_ISLNK(found.st_mode):
                member.type, member.linkname = tarfile.SYMTYPE, tree.link(each)
                archive.addfile(member)
            elif stat.S_ISREG(found.st_mode):
                with tree.open(each) as file:
                    member.size = found.st_size
                    if not content.is_sparse(file.fileno()):
                        archive.addfile(member, file)
    return path


class Remnant:
    """A directory that has been copied in. It stays while a command has some of it open."""

    def __init__(self, path: str) -> None:
        self.path, listed = path, dict(Tree(path).walk(""))
        self.inodes = [found.st_ino for found in listed.values()]
        self._versions = {each: version_of(found) for each, found in listed.items()}

    def finish(self, held: Held) -> None:
        """Give the copy what has been written since, and remove it."""
        vetting.open_directories(self.path)
        written = [
            each
            for each, found in Tree(self.path).walk("")
            if not stat.S_ISDIR(found.st_mode)
            and self._versions.get(each) != version_of(found)
            and ".git" not in each.split("/")  # jail has made that afresh meanwhile.
        ]
        copy_in(held, self.path, written)
        HOST.remove(self.path)
