"""The writable layer of a jail that has an image or a scratch workspace.

STATE/layers/ID/         Locked by its jail's owner, or by whoever deletes it. Else it is rubbish.
STATE/layers/ID/upper/   All that the commands changed, as overlayfs with `userxattr` records it.
STATE/layers/ID/work/    For overlayfs.
STATE/layers/ID/thin/    What jail itself adds. On one filesystem, all files have one st_dev.
"""

import contextlib
import os
import threading
from collections.abc import Iterator

from jail.linux import coreutils, locks

_PATIENCE = 0.25


def directory(state_dir: str) -> str:
    return f"{state_dir}/layers"


def create(state_dir: str, jail_id: str) -> tuple[str, locks.Lock]:
    # A launch that is tried again must not meet its first layer, which may be being deleted.
    path = f"{directory(state_dir)}/{jail_id}-{os.urandom(4).hex()}"
    with locks.directory(directory(state_dir)):  # Or a sweep could come between.
        os.mkdir(path, 0o700)
        lock = locks.Lock(path).wait()
    for name in ("upper", "work", "thin"):
        os.mkdir(f"{path}/{name}", 0o700)
    os.chmod(f"{path}/upper", 0o755)
    return path, lock


def _abandoned(state_dir: str) -> Iterator[tuple[str, locks.Lock]]:
    if os.path.isdir(top := directory(state_dir)):
        with locks.directory(top):
            for path in (f"{top}/{name}" for name in os.listdir(top)):
                with contextlib.suppress(FileNotFoundError):
                    if (lock := locks.Lock(path, os.O_DIRECTORY | os.O_NOFOLLOW)).take():
                        yield path, lock


def abandoned(state_dir: str) -> list[str]:
    """The layers that `sweep` would delete."""
    return [path for path, _ in _abandoned(state_dir)]


def sweep(state_dir: str) -> None:
    """Delete the layers whose owners were killed."""
    for path, lock in list(_abandoned(state_dir)):
        delete(path, lock)


def delete(path: str, lock: locks.Lock) -> None:
    """Wait a moment for that. A large layer is left to a process that outlives the caller."""
    actions = [(os.POSIX_SPAWN_DUP2, lock.fd, 0)]  # It keeps other sweeps away.
    quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
    argv, env = ["sh", "-c", coreutils.REMOVE, "jail-delete", path], coreutils.ENVIRONMENT
    with contextlib.closing(lock):
        pid = os.posix_spawn("/bin/sh", argv, env, file_actions=[*actions, *quiet], setpgroup=0)
    reaper = threading.Thread(target=_reap, args=(pid,), name="jail-delete", daemon=True)
    with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
        reaper.start()
        reaper.join(_PATIENCE)


def _reap(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
