"""Mounting, in the unpacker's jail, each new layer above the layers that it changes.

The kernel then records deletions as a stored layer needs them. The unpacker itself can mount
nothing and has no path to the store, so a process of ours does it, as that jail's root.
"""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence

from jail.errors import SetupError
from jail.features.images import calling
from jail.features.images.storage import rights
from jail.linux import mounts, namespaces
from jail.linux.descriptors import close_all, closing

Stack = Callable[[str, str, Sequence[str]], None]  # Takes overlayfs's upper, work and lowers.


@contextlib.contextmanager
def stacker(root: rights.Root, pid: int, target: str) -> Iterator[Stack]:
    """Each call replaces the overlay at `target`, in the mount namespace of `pid`."""
    with calling.started(root, serve, pid, target) as process:

        def stack(upper: str, work: str, lowers: Sequence[str]) -> None:
            assert process.stdin and process.stdout
            with contextlib.suppress(BrokenPipeError):
                os.write(process.stdin.fileno(), f"{json.dumps([upper, work, *lowers])}\n".encode())
            if (said := process.stdout.readline()) != b"\n":
                why = os.fsdecode(said + process.stdout.read()).strip().rpartition("\n")[2]
                raise SetupError(
                    f"cannot stack an image's layers: {why or 'the process for it died'}. That "
                    "needs the kernel's overlay module, and a state directory on a local "
                    "filesystem that has user xattrs and is not an overlay (see XDG_STATE_HOME)"
                )

        yield stack


def serve(pid: int, target: str) -> None:
    """Reads a line for each overlay, and answers with an empty one."""
    theirs = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
    namespaces.unshare(namespaces.NEWNS)  # A copy of the host's, in which this root may mount.
    ours = os.open("/proc/self/ns/mnt", os.O_RDONLY)
    for number, line in enumerate(sys.stdin):
        if number:
            mounts.detach(target)
            namespaces.setns(ours, namespaces.NEWNS)
        with closing(_overlay(json.loads(line))) as merged:
            namespaces.setns(theirs, namespaces.NEWNS)
            with closing(mounts.open_path(target)) as place:
                mounts.move_mount(merged, place)
        print(flush=True)


def _overlay(paths: list[str]) -> int:
    fds = list(map(mounts.open_path, paths))
    os.chdir("/proc/self/fd")  # The kernel takes 255 bytes for the names of all the lowers.
    upper, work, *lowers = map(str, fds)
    os.setxattr(work, "user.jail", b"")  # Without these, overlayfs brings deleted files back.
    named = {"lowerdir": ":".join(lowers), "upperdir": upper, "workdir": work}
    merged = mounts.fsmount("overlay", userxattr=None, volatile=None, **named)
    close_all(fds)
    return merged
