"""Which of the host's directories of objects a private repository may read.

It gets its repository's own. Git also follows links and `objects/info/alternates` to others, but a
jail may have written those, as in a bare repository. So such a directory needs a grant.
"""

import os
import shlex
from collections.abc import Iterable, Iterator

from jail.errors import JailError
from jail.features.git.messages import Mount
from jail.features.git.storage import planted
from jail.features.git.storage.layout import Place
from jail.features.git.storage.setup import Setup
from jail.plan.rules import within

_LARGE_FILES = "lfs/objects"
_OWN = ("objects", _LARGE_FILES)


class CannotBorrow(JailError):
    pass


def _needed(place: Place, alternates: Iterable[str]) -> Iterator[tuple[str, str, str | None]]:
    """Each directory's name below `place.borrowed`, its path, and the grant that the jail lacks."""
    own = {name: f"{place.path}/{name}" for name in _OWN}
    for name, path in (own | {str(n): path for n, path in enumerate(alternates)}).items():
        if not os.path.isdir(path):
            continue
        if (real := os.path.realpath(path)) == own.get(name):
            yield name, real, None
        elif name == "objects" and planted.is_exposed(place.path):  # Jail's git will write there.
            yield name, real, None if place.setup.may_write(real) else "write"
        else:
            yield name, real, None if place.setup.in_jail(real) else "read"


def borrowed(place: Place, alternates: Iterable[str]) -> dict[str, str]:
    """The host's paths, by their paths in a jail."""
    needed = _needed(place, alternates)
    return {f"{place.borrowed}/{name}": path for name, path, lacking in needed if not lacking}


def check(place: Place, alternates: Iterable[str]) -> None:
    """Raises CannotBorrow. Git works without large files, and LFS itself says that it lacks one."""
    for name, path, lacking in _needed(place, alternates):
        if name == "objects" and within(path, place.root) and path != f"{place.path}/objects":
            raise CannotBorrow(f"its objects are at {path}, which the jail's copy covers")
        if lacking and name != _LARGE_FILES:
            fix = f"if you set that up, add --{lacking} {shlex.quote(path)}"
            raise CannotBorrow(f"it borrows objects from {path}; {fix}")


def mounts(given: Setup, places: list[Place], sources: dict[str, str]) -> Iterator[Mount]:
    """A mount would show what is hidden in a granted directory. A link into the grant does not."""
    own = {f"{place.path}/{name}" for place in places for name in _OWN}
    for path, source in sources.items():
        if source in own:
            yield Mount(path, "borrow", source)
        elif granted := given.in_jail(source):
            yield Mount(path, "link", granted)
