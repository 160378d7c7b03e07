"""Taking on a user's ids, for a process that has the capabilities to."""

import contextlib
import os
from collections.abc import Iterator

from jail.linux import privileges
from jail.linux.proc import Ids


@contextlib.contextmanager
def acting_as(ids: Ids | None) -> Iterator[None]:
    """Meanwhile the kernel judges each file call as that user's. None changes nothing."""
    if ids is None:
        yield
        return
    uid, gid, groups = ids
    own_groups = os.getgroups()
    try:
        os.setgroups(groups)
        os.setresgid(-1, gid, -1)
        os.setresuid(-1, uid, -1)
        yield
    finally:
        os.setresuid(-1, 0, -1)
        os.setresgid(-1, 0, -1)
        os.setgroups(own_groups)
        privileges.hide_memory()  # A change of ids can reset that.
