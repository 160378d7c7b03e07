"""Which jails may have written a tree since it was last looked through.

STATE/repositories/writers/ID exists from a jail's first command until a look that followed its last
process. Its owner keeps it locked, so one that is not locked is of a jail that was killed. One
with an execute bit is of a jail that is idle, and has looked. A forked worker that uses the
jail has a file of its own, ID-PID.
"""

import contextlib
import fcntl
import glob
import os
import stat
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jail.features.git.storage import setup
from jail.linux import locks
from jail.plan.rules import within

_IDLE = stat.S_IXUSR
_BEFORE_PID = "-"


class Writer(NamedTuple):
    file: str
    store: str
    trees: list[str]
    since_ns: int
    is_alive: bool
    is_own: bool = False  # The jail that is looking.

    @property
    def jails_file(self) -> str:
        """That of the process which opened its jail."""
        top, name = os.path.split(self.file)
        return f"{top}/{name.partition(_BEFORE_PID)[0]}"

    @property
    def is_forked_worker(self) -> bool:
        """When a forked worker ends, its jail and its background commands can go on."""
        return self.file != self.jails_file


# Ask it after each new thing has been seen: an earlier answer lacks a jail that has begun since.
Suspects = Callable[[], list[Writer]]


def directory(state_dir: str) -> str:
    return f"{state_dir}/repositories/writers"


def name_for_worker(jail_id: str) -> str:
    return f"{jail_id}{_BEFORE_PID}{os.getpid()}"


def files_of_workers(jails_file: str) -> list[str]:
    return glob.glob(f"{glob.escape(jails_file)}{_BEFORE_PID}*")


def begin(state_dir: str, jail_id: str, store: str, trees: list[str]) -> locks.Lock:
    """It is locked before it gets its name, or another jail could take this one for dead."""
    setup.save(unnamed := f"{directory(state_dir)}/.{jail_id}", {"store": store, "trees": trees})
    marker = locks.Lock(unnamed).wait()
    os.rename(unnamed, f"{directory(state_dir)}/{jail_id}")
    return marker


def set_idle(marker: locks.Lock, is_idle: bool) -> None:
    """Cheaper than removing it after each command."""
    if not is_idle:
        os.utime(marker.fd)
    os.fchmod(marker.fd, 0o600 | (_IDLE if is_idle else 0))


def near(state_dir: str, trees: list[str]) -> Iterator[Writer]:
    """Those whose trees overlap these."""
    top = directory(state_dir)
    names = os.listdir(top) if os.path.isdir(top) else ()
    for file in (f"{top}/{name}" for name in names if not name.startswith(".")):
        with contextlib.suppress(FileNotFoundError, KeyError), locks.Lock(file) as lock:
            facts = setup.load(file)
            if any(within(a, b) or within(b, a) for a in trees for b in facts["trees"]):
                found, is_alive = os.fstat(lock.fd), not lock.take(fcntl.LOCK_SH)
                if not is_alive or not found.st_mode & _IDLE:
                    yield Writer(file, facts["store"], facts["trees"], found.st_mtime_ns, is_alive)


def of(writers: list[Writer], path: str) -> list[Writer]:
    return [writer for writer in writers if any(within(path, tree) for tree in writer.trees)]


def left_to_us(writers: list[Writer]) -> list[Writer]:
    """Any other is alive, and will itself check what it wrote."""
    return [writer for writer in writers if writer.is_own or not writer.is_alive]
