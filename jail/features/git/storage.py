"""What jail remembers about repositories, in its state directory, which no jail can reach."""

import contextlib
import os
from collections.abc import Iterable
from hashlib import sha256

from jail.linux import atomic
from jail.plan.host import Host

_MAX_REMEMBERED = 64


def _file(host: Host, kind: str, *key: str) -> str:
    digest = sha256(os.fsencode("\0".join(key))).hexdigest()
    return f"{host.resolve(host.state_dir).path}/git-v1/{kind}-{digest}"


def pointer_note(host: Host, dot_git: str, git_dir: str) -> str:
    """The file that exists if the user, and no jail, tied this `.git` file to that directory."""
    return _file(host, "pointer", dot_git, git_dir)


def repositories(host: Host, workspace: str) -> list[str]:
    """The directories in which an earlier run left a repository, newest first."""
    listed = os.fsdecode(host.read(_file(host, "repositories", workspace), 1 << 19))
    return [path for path in listed.split("\0") if path]


def remember_repositories(workspace: str, directories: Iterable[str]) -> None:
    host = Host()
    known = dict.fromkeys([*directories, *filter(os.path.isdir, repositories(host, workspace))])
    listed = "\0".join(list(known)[:_MAX_REMEMBERED])
    with contextlib.suppress(OSError):  # A later run then has to search again.
        atomic.write(_file(host, "repositories", workspace), os.fsencode(listed))


def knows_remote(host: Host, config: str, key: str, url: str) -> bool:
    """Whether a jail, and not the user, gave a remote this URL."""
    return host.machine.lexists(_file(host, "remote", config, key, url))


def remember_remote(host: Host, config: str, key: str, url: str) -> None:
    """Raises OSError, since a remote that is not on record would pass for the user's."""
    atomic.write(_file(host, "remote", config, key, url), b"")
