"""Moving files that a command may have made from the host into a held directory's copy.

They may be the user's too, so none may get lost, and no secret among them may reach the jail.
What cannot be held whole stays in the workspace, under a name that no program obeys.
"""

import contextlib
import os
import stat
import time
from collections.abc import Callable

from jail.errors import JailError
from jail.features.git.storage import hiding, vetting
from jail.features.git.storage.held import MOST_BYTES, MOST_FILES, Held
from jail.features.git.storage.layout import HOST
from jail.features.git.storage.setup import Setup
from jail.features.git.storage.survey import MayBeOpen
from jail.linux import content
from jail.linux.tree import Tree, version_of
from jail.plan.rules import within
from jail.policy import secret_names

Listing = dict[str, os.stat_result]
_IGNORE_ALL = b"\n# jail added this line and the next. Delete both if you accept these files.\n*\n"


class Intake:
    def __init__(self, given: Setup, tell: Callable[[str], None]) -> None:
        self._setup, self._tell = given, tell
        self.originals: dict[str, list[str]] = {}  # The archives of each held directory.
        self._left_open: dict[str, dict[str, object]] = {}  # Copied in, and not yet removed.

    def take(self, held: Held, aside: str, may_be_open: MayBeOpen) -> None:
        """`aside` has the files that were in the host's directory."""
        path, source = f"{held.host.top}/{held.name}", Tree(aside, self._setup.owner)
        try:
            listed = _listing(source)
            withheld = self._withheld(path, listed)
            visible = {each: listed[each] for each in listed if each not in withheld}
            archives = [self._archive(held.name, source, visible)] if len(visible) > 1 else []
            if withheld:
                also = "".join(f"; the other files are also in {each}" for each in archives)
                raise JailError(f"{min(withheld) or 'it'} is hidden{also}")
            if archives:
                self.originals.setdefault(path, []).extend(archives)
                _copy_in(held, source, listed)
            if not may_be_open([found.st_ino for found in listed.values()]):
                HOST.remove(aside)
                return
            _ignore_all(source)
            self._left_open[aside] = _versions(source)
        except (JailError, OSError) as error:
            self.leave(path, aside, f" ({error})")

    def clear_up(self, has_company: Callable[[str], bool]) -> None:
        """Call while the jail has no process."""
        while self._left_open:
            aside, versions = self._left_open.popitem()
            if not has_company(aside) and _versions(Tree(aside)) == versions:
                with contextlib.suppress(OSError):
                    HOST.remove(aside)
            if HOST.stat(aside):
                self._tell(f"what a command may have written since jail moved it is in {aside}")

    def leave(self, path: str, aside: str, why: str = "") -> None:
        """It stays in the workspace, under its new name."""
        is_directory = HOST.kind(aside) == "directory"
        with contextlib.suppress(OSError):
            if is_directory:
                _ignore_all(Tree(aside, self._setup.owner))
        then = "; then take jail's lines out of the .gitignore" if is_directory else ""
        self._tell(
            f"programs on the host would obey {path}, which a command may have made; it is "
            f"now {aside}{why}; {vetting.how_to_accept(aside, path)}{then}"
        )

    def _withheld(self, path: str, listed: Listing) -> set[str]:
        """The hidden files, and the secrets that have no cover yet. The copy must have none."""
        withheld = set[str]()
        for each, found in listed.items():  # Directories come before what is in them.
            was_at, is_dir = f"{path}/{each}".removesuffix("/"), stat.S_ISDIR(found.st_mode)
            if (
                os.path.dirname(each) in withheld
                or (stat.S_ISREG(found.st_mode) and secret_names.of_path(was_at))
                or hiding.is_hidden(self._setup, was_at, is_dir=is_dir)
            ):
                withheld.add(each)
        return withheld

    def _archive(self, name: str, source: Tree, listed: Listing) -> str:
        """A command can destroy the copy. No program obeys what is in an archive."""
        import tarfile

        os.makedirs(directory := f"{self._setup.store}/originals", 0o700, exist_ok=True)
        path = f"{directory}/{name.lstrip('.')}-{time.time_ns()}.tar"
        with tarfile.open(path, "x") as archive:
            for each, found in listed.items():
                member = tarfile.TarInfo(os.path.join(name, each))
                member.mode, member.mtime = found.st_mode & 0o777, int(found.st_mtime)
                if stat.S_ISDIR(found.st_mode):
                    member.type = tarfile.DIRTYPE
                    archive.addfile(member)
                elif stat.S_ISLNK(found.st_mode):
                    member.type, member.linkname = tarfile.SYMTYPE, source.link(each)
                    archive.addfile(member)
                elif stat.S_ISREG(found.st_mode):
                    member.size = found.st_size
                    with source.open(each) as file:
                        archive.addfile(member, file)
        return path


def _ignore_all(aside: Tree) -> None:
    """The user's own rules do not match its new name, so `git add -A` would commit it."""
    if not (found := aside.stat(".gitignore")):
        aside.write(".gitignore", _IGNORE_ALL)
    elif (old := aside.read(".gitignore", MOST_BYTES)) is not None:
        aside.write(".gitignore", old + _IGNORE_ALL, found.st_mode)


def _listing(source: Tree) -> Listing:
    """Raises if the copy could not have it all."""
    listed: Listing = {}
    for each, found in source.walk(""):
        listed[each] = found
        if len(listed) > MOST_FILES:
            raise JailError(f"it has more than {MOST_FILES} files")
        if stat.S_ISREG(found.st_mode):
            with source.open(each) as file:
                if found.st_size > MOST_BYTES or content.is_sparse(file.fileno()):
                    raise JailError(f"{each} is sparse or too large to review")
    return listed


def _copy_in(held: Held, source: Tree, listed: Listing) -> None:
    """Directories are merged. An edit that waits in the copy is renamed if it is in the way."""
    waiting = [change.path for change in held.waiting() if change.found]
    for each, found in listed.items():
        target = f"{held.name}/{each}".removesuffix("/")
        if stat.S_ISDIR(found.st_mode) and held.copy.kind(target) == "directory":
            continue
        if held.copy.stat(target) and any(within(path, target) for path in waiting):
            old = held.copy.read(target, MOST_BYTES)
            if old is None or old != source.read(each, MOST_BYTES):
                vetting.set_aside(f"{held.copy.top}/{target}")
        held.copy.remove(target)
    for name in source.names(""):
        source.copy(name, held.copy, f"{held.name}/{name}")


def _versions(tree: Tree) -> dict[str, object]:
    return {each: version_of(found) for each, found in tree.walk("")}
