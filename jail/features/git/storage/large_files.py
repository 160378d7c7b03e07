"""LFS's objects, each of which is named for its content."""

import hashlib
import os
import re
import stat

from jail.features.git.storage.layout import Place

_OBJECT = re.compile(r"lfs/objects/(\w\w)/(\w\w)/(\1\2[0-9a-f]{60})")


def _listed(top: str) -> set[str]:
    found = (f"{path}/{name}" for path, _, names in os.walk(f"{top}/lfs/objects") for name in names)
    return {name for path in found if _OBJECT.fullmatch(name := path[len(top) + 1 :])}


def bring(place: Place) -> None:
    """The jail's own go to the host. Each is checked as it is copied."""
    private, host = place.private, place.host
    for path in _listed(private.top) - _listed(host.top):
        if private.kind(path) == "file":
            private.copy(path, host, temporary := f"lfs/tmp/jail-{os.urandom(6).hex()}")
            with host.open(temporary) as file:
                is_right = path.endswith(hashlib.file_digest(file, "sha256").hexdigest())
            if is_right:
                host.make_directory(os.path.dirname(path))
                host.rename(temporary, path)
            host.remove(temporary)


def lend(place: Place) -> None:
    """The jail gets a link to each of the host's, since a push looks in no other directory."""
    if hosts := _listed(place.path):
        for path in hosts - _listed(place.private.top):
            place.private.write(path, f"{place.borrowed}/{path}".encode(), stat.S_IFLNK)
