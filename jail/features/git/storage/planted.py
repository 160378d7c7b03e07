"""Links in a git directory that a jail could write directly, as it can a bare repository.

Git follows them when it writes a ref, a log or an index, and would so change any file for jail.
"""

import contextlib
import os
from collections.abc import Iterator

from jail.errors import JailError
from jail.features.git.storage.layout import Place

_SHARED = (
    "objects",
    "rr-cache",
    "lfs",
)  # Tools such as `repo` link these. Hashes name their files.


def refuse_links(place: Place) -> None:
    """Call before the host's git writes there. Raises JailError."""
    if ".git" in place.root.split("/"):  # Jails get a private repository in its place.
        return
    for link in _links_in(place.path):
        name = link.removeprefix(f"{place.path}/")
        if not (name in _SHARED and place.setup.may_write(os.path.realpath(link))):
            raise JailError(f"git would write through the link {link}, which a jail may have made")


def _links_in(git_dir: str) -> Iterator[str]:
    """Jail's git runs no hook, and each submodule is checked as a repository of its own."""
    pending, left_out = [git_dir], (f"{git_dir}/hooks", f"{git_dir}/modules")
    for directory in pending:
        with contextlib.suppress(FileNotFoundError), os.scandir(directory) as entries:
            for entry in (each for each in entries if each.path not in left_out):
                if entry.is_symlink():
                    yield entry.path
                elif entry.is_dir():
                    pending.append(entry.path)
