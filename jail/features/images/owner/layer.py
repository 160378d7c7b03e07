"""The writable layer of a jail that has an image or a scratch workspace.

STATE/layers/ID/         Locked by its jail's owner, or by whoever deletes it. Else it is rubbish.
STATE/layers/ID/upper/   All that the commands changed, as overlayfs with `userxattr` records it.
STATE/layers/ID/work/    For overlayfs.
STATE/layers/ID/thin/    What jail itself adds. On one filesystem, all files have one st_dev.
"""

import _thread
import contextlib
import fcntl
import os
import stat
import threading

from jail.features.images.storage.store import Hold
from jail.linux import coreutils, locks
from jail.plan.plan import Plan

_FEW_ENTRIES, _FEW_BYTES = 200, 4 << 20  # What the caller may be kept waiting for.
# coreutils follow no link, and cope with a tree of any depth.
_DELETE = """
rm -rf -- "$1" || { chmod -R u+rwx -- "$1"; rm -rf -- "$1"; }
"""


def directory(state_dir: str) -> str:
    return f"{state_dir}/layers"


class OpenLayer:
    """It keeps the image in the store until `close`."""

    def __init__(self, plan: Plan, jail_id: str) -> None:
        self.copying = threading.Lock()  # Held during a snapshot, for which new commands wait.
        self.last_copy: Hold | None = None  # Forks share it for as long as nothing changes.
        self.fingerprint: str | None = None  # Of `upper`, when that copy was made.
        self.state_dir, self._pid = plan.host.resolve(plan.host.state_dir).path, os.getpid()
        # A launch that is tried again must not meet its first layer, which may be being deleted.
        self.directory = f"{directory(self.state_dir)}/{jail_id}-{os.urandom(4).hex()}"
        self.upper = f"{self.directory}/upper"
        with contextlib.ExitStack() as undo:
            image = plan.image or plan.scratch_image
            self.hold = undo.enter_context(Hold(self.state_dir, image)) if image else None
            with locks.directory(directory(self.state_dir)):  # Or a sweep could come between.
                os.mkdir(self.directory, 0o700)
                self._lock = os.open(self.directory, os.O_DIRECTORY)
                undo.callback(os.close, self._lock)
                fcntl.flock(self._lock, fcntl.LOCK_EX)
            for name in ("upper", "work", "thin"):
                os.mkdir(f"{self.directory}/{name}", 0o700)
            os.chmod(self.upper, 0o755)
            if account := plan.spec.account:
                os.chown(self.upper, *account[:2])
            undo.pop_all()

    def keep_copy(self, hold: Hold, fingerprint: str | None) -> None:
        older, self.last_copy, self.fingerprint = self.last_copy, hold, fingerprint
        if older:
            older.release()

    def close(self) -> None:
        """Call when the jail has gone."""
        if self._pid == os.getpid():  # Else this is a forked worker's copy.
            with contextlib.suppress(OSError):  # The next sweep tries again.
                _delete(self.directory, self._lock)
                sweep(self.state_dir)
        os.close(self._lock)
        for hold in filter(None, [self.last_copy, self.hold]):
            hold.release()


def abandoned(state_dir: str) -> list[str]:
    """The layers that `sweep` would delete."""
    top, found = directory(state_dir), []
    if os.path.isdir(top):
        with locks.directory(top):
            for name in os.listdir(top):
                with contextlib.suppress(FileNotFoundError):
                    fd = os.open(f"{top}/{name}", os.O_DIRECTORY | os.O_NOFOLLOW)
                    if locks.try_acquire(fd, fcntl.LOCK_EX):
                        found.append(f"{top}/{name}")
                    locks.release(fd)
    return found


def sweep(state_dir: str) -> None:
    """Delete the layers whose owners were killed."""
    top, abandoned = directory(state_dir), {}
    with contextlib.ExitStack() as opened:
        with locks.directory(top):
            for name in os.listdir(top):
                with contextlib.suppress(FileNotFoundError):
                    fd = os.open(f"{top}/{name}", os.O_DIRECTORY | os.O_NOFOLLOW)
                    if locks.try_acquire(fd, fcntl.LOCK_EX):
                        opened.callback(os.close, fd)
                        abandoned[f"{top}/{name}"] = fd
                    else:
                        os.close(fd)
        for path, fd in abandoned.items():
            _delete(path, fd)


def _delete(path: str, lock: int) -> None:
    """A small layer goes at once. A large one is left to a process that outlives the caller."""
    with contextlib.suppress(OSError):
        if _SmallTree().empty(lock):
            os.rmdir(path)
            return
    actions = [(os.POSIX_SPAWN_DUP2, lock, 0)]  # It keeps other sweeps away.
    quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
    argv, env = ["sh", "-c", _DELETE, "jail-delete", path], coreutils.ENVIRONMENT
    pid = os.posix_spawn("/bin/sh", argv, env, file_actions=[*actions, *quiet], setpgroup=0)
    _thread.start_new_thread(_reap, (pid,))


def _reap(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)


class _SmallTree:
    """Deletes by descriptor, following no link, until that has cost too much."""

    def __init__(self) -> None:
        self._entries, self._bytes = 0, 0

    def empty(self, directory: int) -> bool:
        with os.scandir(directory) as entries:
            return all(self._remove(entry, directory) for entry in entries)

    def _remove(self, entry: os.DirEntry[str], directory: int) -> bool:
        found = entry.stat(follow_symlinks=False)
        self._entries += 1
        self._bytes += found.st_blocks * 512
        if self._entries > _FEW_ENTRIES or self._bytes > _FEW_BYTES:
            return False
        if not stat.S_ISDIR(found.st_mode):
            os.unlink(entry.name, dir_fd=directory)
            return True
        fd = os.open(entry.name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=directory)
        try:
            os.chmod(f"/proc/self/fd/{fd}", 0o700)
            inner = os.open(".", os.O_DIRECTORY, dir_fd=fd)
        finally:
            os.close(fd)
        try:
            if not self.empty(inner):
                return False
        finally:
            os.close(inner)
        os.rmdir(entry.name, dir_fd=directory)
        return True
