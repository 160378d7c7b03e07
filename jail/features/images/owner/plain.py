"""The layer that lets a jail with one user run on an image whose files have several owners."""

import contextlib
import os

from jail.features.images import calling
from jail.features.images.storage import changes, copying, store


def layer_of(state_dir: str, image: store.Image) -> str:
    """Made for the first such jail, and deleted with the image, which the caller holds."""
    path = store.layer_path(state_dir, store.plain_layer_id(image.digest))
    if not os.path.isdir(path):
        with changes.work_directory(state_dir) as work:
            os.mkdir(made := f"{work}/layer", 0o700)
            calling.call(copying.plain_layer, image.layers, f"{made}/files")
            with contextlib.suppress(OSError):  # Another jail was quicker.
                os.rename(made, os.path.dirname(path))
    return path
