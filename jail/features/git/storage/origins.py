"""Marks for a repository that comes from a jail as plain files, as in a held directory.

`vetting` and `config_exchange` give the same marks to one that has a private repository.
"""

import os

from jail.errors import StageError
from jail.features.git.storage import settings
from jail.features.git.storage.running import GitError, parse_settings
from jail.features.git.storage.setup import Setup
from jail.policy.git_logins import without_login


def can_be_marked(git_dir: str) -> bool:
    """Whether it is in a `.git`. Elsewhere, a `config` may be any file."""
    return ".git" in git_dir.split("/")


def marked(given: Setup, new: bytes, old: bytes | None) -> bytes:
    """A jail's version of a repository's config, with a mark for all that is new in it."""
    if b"[" not in new:  # It has no settings, as when it is a branch of that name.
        return new
    try:
        jails, hosts = (settings.by_key(parse_settings(given, each or b"")) for each in (new, old))
    except GitError as error:
        raise StageError(f"git cannot read it: {error}") from None
    marks = []
    if old is None or settings.MADE_BY_JAIL in hosts:
        marks.append((settings.MADE_BY_JAIL, "true"))
    for key in filter(settings.is_url, jails):
        origin = settings.origin_key(key)
        users = {*map(without_login, hosts.get(key, ()))}.difference(hosts.get(origin, ()))
        marks += ((origin, url) for url in map(without_login, jails[key]) if url not in users)
    missing = [(key, value) for key, value in marks if value not in jails.get(key, ())]
    # The empty line ends a last value that a backslash continues.
    return new + os.fsencode(f"\n\n{settings.text(missing)}") if missing else new
