"""What jail remembers about repositories, in its state directory, which no jail can reach."""

import contextlib
import os
from collections.abc import Sequence
from hashlib import sha256

from jail.features.git.storage.settings import Values, origin_key
from jail.features.git.storage.setup import name_for
from jail.linux import atomic
from jail.plan.host import Host
from jail.policy.git_logins import without_login


def _file(host: Host, kind: str, *key: str) -> str:
    digest = sha256(os.fsencode("\0".join(key))).hexdigest()
    return f"{host.resolve(host.state_dir).path}/git-v1/{kind}-{digest}"


def pointer_note(host: Host, dot_git: str, git_dir: str) -> str:
    """The file that exists if the user, and no jail, tied this `.git` file to that directory."""
    return _file(host, "pointer", dot_git, git_dir)


def is_jails_url(host: Host, config: str, values: Values, key: str, url: str) -> bool:
    """Whether a jail, and not the user, gave a remote this URL. `values` has its `origin_key`."""
    url = without_login(url)
    # Release 0.2.0 kept a note here in place of a mark.
    return url in values.get(origin_key(key), ()) or host.machine.lexists(
        _file(host, "remote", config, key, url)
    )


def users_urls(host: Host, config: str, values: Values, key: str) -> list[str]:
    """The URLs under `key` that no jail gave that remote. `values` are those in `config`."""
    return [url for url in values.get(key, ()) if not is_jails_url(host, config, values, key, url)]


def _setting_note(state_dir: str, repository: str, key: str, values: Sequence[str]) -> str:
    return f"{state_dir}/git-v1/setting-{name_for(repository, key, *values)}"


def knows_setting(state_dir: str, repository: str, key: str, values: Sequence[str]) -> bool:
    """Whether jail, and not the user, gave the key these values. None at all is a removal."""
    return os.path.lexists(_setting_note(state_dir, repository, key, values))


def remember_setting(state_dir: str, repository: str, key: str, values: Sequence[str]) -> None:
    atomic.write(_setting_note(state_dir, repository, key, values), b"")


def _version_note(state_dir: str, repository: str, path: str, blob: str) -> str:
    return f"{state_dir}/git-v1/version-{name_for(repository, path, blob)}"


def knows_version(state_dir: str, repository: str, path: str, blob: str) -> bool:
    """Whether a jail's commit or index gave this path this blob. An id of zeros is a deletion."""
    return os.path.lexists(_version_note(state_dir, repository, path, blob))


def remember_version(state_dir: str, repository: str, path: str, blob: str) -> None:
    atomic.write(_version_note(state_dir, repository, path, blob), b"")


def _commits_note(state_dir: str, repository: str) -> str:
    return f"{state_dir}/git-v1/commits-{name_for(repository)}"


def known_commits(state_dir: str, repository: str) -> set[str]:
    """The ids of those that came from a jail."""
    with contextlib.suppress(FileNotFoundError), open(_commits_note(state_dir, repository)) as file:
        return set(file.read().split())
    return set()


def remember_commits(state_dir: str, repository: str, commits: list[str]) -> None:
    """Jails append at once, so it is one write. Its first newline ends one that was cut short."""
    os.makedirs(f"{state_dir}/git-v1", 0o700, exist_ok=True)
    with open(_commits_note(state_dir, repository), "ab") as file:
        file.write("".join(f"\n{commit}" for commit in commits).encode())
