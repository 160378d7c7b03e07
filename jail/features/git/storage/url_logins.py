"""The logins in the URLs of a repository's remotes, which a jail does not get."""

import os
import re
from collections.abc import Callable, Collection, Iterator

from jail.features.git.messages import Mount
from jail.features.git.storage import hiding, login_covers, wildcards
from jail.features.git.storage.layout import HOST
from jail.features.git.storage.settings import ANY_USER, Listed, Settings, is_url
from jail.features.git.storage.setup import Setup, name_for
from jail.linux.tree import Tree
from jail.policy.git_logins import without_login


def covers(
    given: Setup, git_dir: str, tell: Callable[[str], None], *, is_writable: bool = False
) -> Iterator[Mount]:
    """For a repository of the host's that the jail sees with no private one over it."""
    found = login_covers.search(git_dir)
    for path, cover in found.covers.items():
        if login_covers.grant_for(path) in given.granted or hiding.is_hidden(given, path):
            continue
        if not cover:
            tell(login_covers.warning_for(path))
        if not HOST.stat(copy := f"{given.store}/cover-{name_for(path, cover)}"):
            Tree("", given.owner).write(copy, os.fsencode(cover))
        yield Mount(path, "read", given.in_store(copy))
        if is_writable and path not in found.configs:  # Git updates no ref without its reflog.
            yield Mount(path, "write", given.in_store(copy))


def needing_stand_in(listed: list[Listed], conditions: list[str]) -> list[list[str]]:
    """The remotes that would meet an `includeIf` only by losing their login, each without it."""
    return [
        [key, bare]
        for key, url in (row.setting for row in listed)
        if is_url(key)
        and (bare := without_login(url)) != url
        and any(wildcards.meets(c, bare) and not wildcards.meets(c, url) for c in conditions)
    ]


def met_unseen(hosts: Settings, jails: Settings, conditions: list[str]) -> list[str]:
    """Those that a remote meets on the host, though none does as the jail's git sees them."""

    def is_met(condition: str, values: Settings) -> bool:
        return any(wildcards.meets(condition, url) for key, url in values if is_url(key))

    return [each for each in conditions if is_met(each, hosts) and not is_met(each, jails)]


def with_stand_ins(values: Settings, needing: Collection[list[str]]) -> Settings:
    return [
        (key, re.sub(r"^https?://", rf"\g<0>{ANY_USER}@", url) if [key, url] in needing else url)
        for key, url in values
    ]


def without_stand_ins(values: Settings) -> Settings:
    """Git also builds a submodule's URL from a remote's."""
    return [(key, re.sub(rf"^(https?://){ANY_USER}@", r"\1", value)) for key, value in values]
