"""Whether a file with a secret's name has anything to hide. The plan and the owner both ask."""

import contextlib
import os
import stat
from collections.abc import Iterator

from jail.features.secrets import showing
from jail.plan.host import Host
from jail.plan.rules import ancestors, within
from jail.policy import secret_names


def is_searched(workspace: str, path: str) -> bool:
    names = path.removeprefix(workspace).split("/")
    return within(path, workspace) and not any(name in secret_names.NOT_SEARCHED for name in names)


def cover_for(host: Host, workspace: str, path: str, templates: list[str]) -> str | None:
    """What a jail is to read in place of the file at `path`. None if it may have the file."""
    real, kind = host.resolve(path).path, secret_names.of_path(path)
    assert kind is not None
    content, name = host.read(real, showing.MOST_BYTES + 1), os.path.relpath(real, workspace)
    if len(content) > showing.MOST_BYTES or real in host.barred:
        return showing.shown("other", "?", (), name)
    beside = (each for each in templates if os.path.dirname(each) == os.path.dirname(path))
    visible = (
        each for each in beside if stat.S_ISREG(host.mode(each)) and _has_one_name(host, each)
    )
    known = {line for each in visible for line in _lines(host.read(each, showing.MOST_BYTES))}
    if showing.shown(kind, os.fsdecode(content), known, name) is None:
        return None
    if top := next((each for each in ancestors(real) if host.exists(f"{each}/.git")), None):
        from jail.features.git.storage import knowing

        if (versions := knowing.versions(host, top, real[len(top) + 1 :], content)) is None:
            return None
        known.update(_lines(versions))
    return showing.shown(kind, os.fsdecode(content), known, name)


def hides_values(path: str, cover: str) -> bool:
    """Whether a program that reads it may go wrong without a word."""
    return secret_names.of_path(path) == "dotenv" and cover.startswith(showing.NOTE)


def _lines(content: bytes) -> list[str]:
    return showing.lines_of(os.fsdecode(content))


def _has_one_name(host: Host, path: str) -> bool:
    """A jail could make a secret its own template, with a link."""
    with contextlib.suppress(OSError):
        return host.machine.lstat(path).st_nlink == 1
    return False


def other_names(host: Host, directories: list[str], path: str) -> Iterator[str]:
    """The hard links to `path` in these directories."""
    try:
        file = host.machine.lstat(path)
    except OSError:
        return
    for directory in directories if file.st_nlink > 1 else ():
        with contextlib.suppress(OSError), os.scandir(directory) as entries:
            same = [entry.path for entry in entries if entry.inode() == file.st_ino]
            yield from (
                each for each in same if each != path and os.path.samestat(os.lstat(each), file)
            )


def live_server(host: Host, lock: str) -> int | None:
    """The host's PostgreSQL that has this lock. One in a jail would take its pid for dead."""
    pid = host.read(lock, 16).partition(b"\n")[0]
    with contextlib.suppress(OSError):
        if pid.isdigit() and host.machine.readlink(f"/proc/{int(pid)}/cwd") == os.path.dirname(
            lock
        ):
            return int(pid)
    return None


def server_warning(directory: str, pid: int) -> str:
    return (
        f"{directory} is read-only, as the host's process {pid} is serving from it; a second "
        "server would corrupt it"
    )
