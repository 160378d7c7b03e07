"""Git's three-way merge of one text file."""

import contextlib
import tempfile

from jail.errors import JailError
from jail.features.git.storage.running import Git
from jail.features.git.storage.setup import Setup
from jail.linux.tree import Tree


def merged(given: Setup, base: bytes, host: bytes, staged: bytes) -> bytes | None:
    """None if the edits overlap, a file is binary, or there is no git."""
    with contextlib.suppress(JailError), tempfile.TemporaryDirectory(prefix="jail-merge.") as top:
        sides = {"host": host, "base": base, "staged": staged}
        for name, content in sides.items():
            Tree(top).write(name, content)
        if given.git:
            return Git(given, top, {"GIT_DIR": "/dev/null"})("merge-file", "-p", "-q", *sides)
    return None
