"""Giving the user the files that a jail's other users have made in a stage or a lasting home,
which jail and later jails must be able to read.

STATE/loans/ID   JSON, format 1: the trees that one jail could write. Locked while that jail runs.

The user's own directories are left alone. A container has the same subordinate ids as a jail, so
nothing tells whose a file there is.
"""

import contextlib
import json
import os
import stat
from collections.abc import Iterator

from jail.errors import JailError, SetupError
from jail.features.images import calling
from jail.features.images.storage import layers, rights
from jail.linux import atomic, coreutils, locks, rlimits
from jail.linux.descriptors import closing
from jail.linux.mounts import NOTHING_THERE, open_path
from jail.plan.rules import within

VERSION = 1


def lend(state_dir: str, jail_id: str, trees: list[str], tools: rights.Tools) -> locks.Lock:
    """Call `sweep` after releasing the lock."""
    assert tools.id_maps
    with contextlib.suppress(JailError):  # The loan stays, for a later sweep to report.
        sweep(state_dir, tools)
    with locks.directory(top := f"{state_dir}/loans"):
        atomic.write(f"{top}/{jail_id}", json.dumps({"version": VERSION, "trees": trees}).encode())
        return locks.Lock(f"{top}/{jail_id}").wait()


def _may_hold_others_files(trees: list[str]) -> bool:
    tests = ["(", "!", "-uid", str(os.getuid()), "-o", "!", "-gid", str(os.getgid()), ")"]
    done = coreutils.run("find", *trees, *tests, "-print", "-quit")
    return bool(done.stdout or done.returncode)


def sweep(state_dir: str, tools: rights.Tools | None = None) -> None:
    """End the loans of jails that are gone, but for those that share a tree with a running one."""
    with contextlib.ExitStack() as held:
        for path, trees in _due(f"{state_dir}/loans", held):
            tools = tools or rights.tools()
            if tools.id_maps is None:
                return
            if _may_hold_others_files(trees):
                calling.call(take_back, path, using=tools)
            os.unlink(path)


def due(state_dir: str) -> list[str]:
    """The loans that `sweep` would end."""
    with contextlib.ExitStack() as held:
        return [path for path, _ in _due(f"{state_dir}/loans", held)]


def _read(path: str) -> list[str]:
    with open(path) as file:
        stored = json.load(file)
    if stored["version"] != VERSION:
        raise SetupError(f"{path} is not in a format that this release reads")
    return list(stored["trees"])


def _due(top: str, held: contextlib.ExitStack) -> list[tuple[str, list[str]]]:
    if not os.path.isdir(top):
        return []
    ended, in_use = [], list[str]()
    with locks.directory(top):
        for path in (f"{top}/{name}" for name in os.listdir(top) if name.isalnum()):
            with contextlib.suppress(FileNotFoundError):  # Another sweep has just ended it.
                if held.enter_context(locks.Lock(path)).take():
                    ended.append((path, _read(path)))
                else:
                    in_use += _read(path)
    return [
        (path, trees)
        for path, trees in ended
        if not any(within(a, b) or within(b, a) for a in trees for b in in_use)
    ]


def take_back(path: str) -> None:
    """As an image's root. Another jail may be changing the trees, so no link is followed."""
    rlimits.raise_open_files()  # One for each level.
    for top in _read(path):
        for fd, found in _walk(top):
            if found.st_uid or found.st_gid:
                _give_to_root(f"/proc/self/fd/{fd}", found)


def _walk(top: str) -> Iterator[tuple[int, os.stat_result]]:
    """Each directory is yielded before it is entered. The tree can be of any depth."""
    stack = [(open_path("/"), [top.lstrip("/")])]
    while stack:
        parent, names = stack[-1]
        if not names:
            os.close(stack.pop()[0])
            continue
        try:
            with closing(open_path(names.pop(), parent)) as fd:
                yield fd, (found := os.fstat(fd))
                if stat.S_ISDIR(found.st_mode):
                    with layers.entered(".", fd) as opened:
                        stack.append((os.dup(fd), os.listdir(opened)))
        except OSError as error:  # It has gone, or belongs to another user of the host.
            if error.errno not in NOTHING_THERE and not isinstance(error, PermissionError):
                raise


def _give_to_root(path: str, found: os.stat_result) -> None:
    """An id of the host's that the namespace lacks looks like `nobody`. Then a first step fails."""
    with contextlib.suppress(PermissionError):
        if found.st_uid:
            os.seteuid(found.st_uid)  # Root has no say over a file whose group it lacks.
            try:
                os.chown(path, -1, 0)
            finally:
                os.seteuid(0)
        else:
            os.chown(path, -1, found.st_gid)
        os.chown(path, 0, 0)
