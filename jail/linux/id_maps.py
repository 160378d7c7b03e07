"""A user namespace in which root is this user, and the other ids are subordinate: see subuid(5)."""

import errno
import os
from typing import NamedTuple

from jail.linux.descriptors import closing


class IdMaps(NamedTuple):
    newuidmap: str  # The paths of these two set-uid programs.
    newgidmap: str
    first_uid: int  # On the host. The namespace calls it 1.
    first_gid: int
    ids: int  # How many there are.

    @property
    def ranges(self) -> tuple[int, int, int]:
        """All that decides what a stored file's owner means."""
        return self.first_uid, self.first_gid, self.ids

    def apply(self, pid: int) -> None:
        """To the new user namespace of `pid`. Raises OSError with the programs' complaint."""
        reader, writer = os.pipe()
        with open(reader, "rb") as complaints:
            with closing(writer):
                children = [
                    self._start(self.newuidmap, pid, os.getuid(), self.first_uid, writer),
                    self._start(self.newgidmap, pid, os.getgid(), self.first_gid, writer),
                ]
            said = os.fsdecode(complaints.read()).strip()
        if sum(os.waitpid(child, 0)[1] for child in children):
            raise OSError(errno.EINVAL, said.partition("\n")[0] or "newuidmap failed")

    def _start(self, program: str, pid: int, own: int, first: int, errors: int) -> int:
        argv = [program, *map(str, (pid, 0, own, 1, 1, first, self.ids))]
        return os.posix_spawn(program, argv, {}, file_actions=[(os.POSIX_SPAWN_DUP2, errors, 2)])
