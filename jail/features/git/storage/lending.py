"""Which of the host's directories of objects a private repository may read.

It gets its repository's own. Git also follows links and `objects/info/alternates` to others, but a
jail may have written those, as in a bare repository. So such a directory needs a grant.
"""

import os
import shlex
from collections.abc import Iterable, Iterator

from jail.errors import JailError
from jail.features.git.messages import Mount
from jail.features.git.storage.layout import Place
from jail.features.git.storage.setup import Setup

_LARGE_FILES = "lfs/objects"
_OWN = ("objects", _LARGE_FILES)


class NotGranted(JailError):
    pass


def _needed(place: Place, alternates: Iterable[str]) -> Iterator[tuple[str, str, bool]]:
    """Each directory's name below `place.borrowed`, its path, and whether the jail may have it."""
    own = {name: f"{place.path}/{name}" for name in _OWN}
    for name, path in (own | {str(n): path for n, path in enumerate(alternates)}).items():
        if os.path.isdir(path):
            real = os.path.realpath(path)
            yield name, real, real == own.get(name) or place.setup.in_jail(real) is not None


def borrowed(place: Place, alternates: Iterable[str]) -> dict[str, str]:
    """The host's paths, by their paths in a jail."""
    needed = _needed(place, alternates)
    return {f"{place.borrowed}/{name}": path for name, path, is_allowed in needed if is_allowed}


def check(place: Place, alternates: Iterable[str]) -> None:
    """Raises NotGranted. Git works without large files, and LFS itself says that it lacks one."""
    for name, path, is_allowed in _needed(place, alternates):
        if not is_allowed and name != _LARGE_FILES:
            fix = f"if you set that up, add --read {shlex.quote(path)}"
            raise NotGranted(f"it borrows objects from {path}; {fix}")


def mounts(given: Setup, places: list[Place], sources: dict[str, str]) -> Iterator[Mount]:
    """A mount would show what is hidden in a granted directory. A link into the grant does not."""
    own = {f"{place.path}/{name}" for place in places for name in _OWN}
    for path, source in sources.items():
        if source in own:
            yield Mount(path, "borrow", source)
        elif granted := given.in_jail(source):
            yield Mount(path, "link", granted)
