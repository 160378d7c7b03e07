"""What jail remembers about repositories, in its state directory, which no jail can reach.

Planning writes here as soon as it has checked a fact. Any later, a second launch could find the
workspace on record as once writable, and the fact not yet there.
"""

import contextlib
import os
from collections.abc import Iterable

from jail.digests import sha256
from jail.plan.host import Host

_MAX_REMEMBERED = 64


def _file(host: Host, kind: str, *key: str) -> str:
    digest = sha256(os.fsencode("\0".join(key))).hexdigest()
    return f"{host.resolve(host.state_dir).path}/git-v1/{kind}-{digest}"


def _write(host: Host, path: str, content: bytes) -> None:
    """A failure is passed over: a later run then grants less, or has to search again."""
    with contextlib.suppress(OSError):
        host.machine.write_state(path, content)


def knows_pointer(host: Host, dot_git: str, git_dir: str) -> bool:
    return host.exists(_file(host, "pointer", dot_git, git_dir))


def remember_pointer(host: Host, dot_git: str, git_dir: str) -> None:
    """Note that the user, and no jail, tied this `.git` file to this git directory."""
    if not host.machine.lexists(path := _file(host, "pointer", dot_git, git_dir)):
        _write(host, path, b"")


def repositories(host: Host, workspace: str) -> list[str]:
    """The directories in which an earlier run left a repository, newest first."""
    listed = os.fsdecode(host.read(_file(host, "repositories", workspace), 1 << 19))
    return [path for path in listed.split("\0") if path]


def remember_repositories(workspace: str, directories: Iterable[str]) -> None:
    host = Host()
    known = dict.fromkeys([*directories, *filter(os.path.isdir, repositories(host, workspace))])
    listed = "\0".join(list(known)[:_MAX_REMEMBERED])
    _write(host, _file(host, "repositories", workspace), os.fsencode(listed))


def knows_remote(host: Host, config: str, key: str, url: str) -> bool:
    """Whether a jail, and not the user, gave a remote this URL."""
    return host.machine.lexists(_file(host, "remote", config, key, url))


def remember_remote(host: Host, config: str, key: str, url: str) -> None:
    """Raises OSError, since a remote that is not on record would pass for the user's."""
    host.machine.write_state(_file(host, "remote", config, key, url), b"")
