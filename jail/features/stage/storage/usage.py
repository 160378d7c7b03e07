"""What each stage costs, and whether it is still wanted."""

import contextlib
import os
from typing import NamedTuple

from jail.errors import StageError
from jail.features.stage.storage.store import Stored
from jail.linux import coreutils


class Usage(NamedTuple):
    size: int  # Bytes on disk.
    last_used: float  # When a jail last opened or closed it, or it was last applied.
    in_use: bool


def of(stage: Stored) -> Usage:
    try:
        stage.lock().release()
        in_use = False
    except StageError:
        in_use = os.path.isdir(stage.directory)
    last_used = stage.facts["began_ns"] / 1e9
    with contextlib.suppress(FileNotFoundError):
        last_used = max(last_used, os.stat(f"{stage.directory}/stage.json").st_mtime)
    return Usage(coreutils.size(os.path.realpath(stage.directory)), last_used, in_use)
