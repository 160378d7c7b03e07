"""The writable layer of a jail that has an image or a scratch workspace.

STATE/layers/ID/         Locked by its jail's owner, or by whoever deletes it. Else it is rubbish.
STATE/layers/ID/upper/   All that the commands changed, as overlayfs with `userxattr` records it.
STATE/layers/ID/work/    For overlayfs.
STATE/layers/ID.users/   The same, for a jail whose files can have subordinate ids.
STATE/layers/ID/thin/    What jail itself adds. On one filesystem, all files have one st_dev.
"""

import contextlib
import os
import threading
from collections.abc import Iterator

from jail.errors import SetupError
from jail.features.images.storage import layers, rights
from jail.linux import coreutils, locks

_PATIENCE = 0.25
_USERS = ".users"


def directory(state_dir: str) -> str:
    return f"{state_dir}/layers"


def create(state_dir: str, jail_id: str, has_users: bool) -> tuple[str, locks.Lock]:
    # A launch that is tried again must not meet its first layer, which may be being deleted.
    path = f"{directory(state_dir)}/{jail_id}-{os.urandom(4).hex()}{_USERS * has_users}"
    with locks.directory(directory(state_dir)):  # Or a sweep could come between.
        os.mkdir(path, 0o700)
        lock = locks.Lock(path).wait()
    layers.inherit_no_acl(path)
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
        with contextlib.ExitStack() as stack, contextlib.suppress(SetupError):
            has_users = path.endswith(_USERS)
            delete(path, lock, stack.enter_context(rights.as_root()) if has_users else None)


def delete(path: str, lock: locks.Lock, root: rights.Root | None) -> None:
    """Wait a moment for that. A large layer is left to a process that outlives the caller."""
    actions = [(os.POSIX_SPAWN_DUP2, lock.fd, 0)]  # It keeps other sweeps away.
    quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
    argv, env = ["sh", "-c", coreutils.REMOVE, "jail-delete", path], coreutils.ENVIRONMENT
    if root:
        actions.append((os.POSIX_SPAWN_DUP2, root.fd, 3))
        argv = ["sh", "-c", 'exec "$@"', "jail-delete", *rights.Root(3).command(*argv)]
    with contextlib.closing(lock):
        pid = os.posix_spawn("/bin/sh", argv, env, file_actions=[*actions, *quiet], setpgroup=0)
    reaper = threading.Thread(target=_reap, args=(pid,), name="jail-delete", daemon=True)
    with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
        reaper.start()
        reaper.join(_PATIENCE)


def _reap(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
