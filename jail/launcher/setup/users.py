"""The user namespace of the commands, in a jail that has several users.

It lies inside bubblewrap's, as in any jail, so its root has no right over the jail's mounts or
network. And the kernel holds all of its users together to the RLIMIT_NPROC of its maker.
"""

import contextlib
import os
import resource
import socket

from jail.linux import forks, namespaces, rlimits
from jail.linux.descriptors import closing


def make_namespace(ids: int, most_processes: int | None, *, beside: int = 0) -> int:
    """Call with every capability in bubblewrap's namespace, and the host's /proc.

    `beside` is how many others that has already.
    """
    with contextlib.suppress(OSError):  # A second wall against nesting, beside the filter.
        _write("/proc/sys/user/max_user_namespaces", str(beside + 1))
    near, far = socket.socketpair()

    def hold() -> None:
        rlimits.lower(resource.RLIMIT_NPROC, most_processes)
        namespaces.unshare(namespaces.NEWUSER)
        far.send(b"1")
        far.recv(1)

    with near:
        with far:
            child = forks.start("jail-users", hold, [far.fileno()])
        if not near.recv(1):
            raise OSError(0, "the kernel refused a second user namespace")
        for name in ("uid_map", "gid_map"):
            _write(f"/proc/{child}/{name}", f"0 0 1\n1 1 {ids}\n")
        made = os.open(f"/proc/{child}/ns/user", os.O_RDONLY)
    os.waitpid(child, 0)
    return made


def _write(path: str, text: str) -> None:
    with closing(os.open(path, os.O_WRONLY)) as fd:
        os.write(fd, text.encode())
