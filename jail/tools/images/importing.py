"""`jail.import_image` and `jail.images`."""

import os
import subprocess

from jail import places
from jail.imagestore import changes, store
from jail.imagestore.store import Image


def import_image(source: str | os.PathLike[str], name: str) -> Image:
    """Store a directory as an image."""
    state_dir = places.state_dir()
    with changes.work_directory(state_dir) as work:
        subprocess.run(["/bin/cp", "-a", "--", source, f"{work}/files"], check=True)
        with changes.add(state_dir, f"{work}/files", None, name) as hold:
            return hold.image


def images() -> list[Image]:
    """The images that have a name, in order of name."""
    state_dir = places.state_dir()
    return [store.find(state_dir, name) for name in store.names(state_dir)]
