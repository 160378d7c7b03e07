"""The logins in the URLs of a repository's remotes, which a jail does not get."""

import os
import re
from collections.abc import Collection, Iterator

from jail.features.git.messages import Mount
from jail.features.git.storage import hiding, layout, wildcards
from jail.features.git.storage.layout import HOST
from jail.features.git.storage.settings import ANY_USER, Listed, Settings, is_url
from jail.features.git.storage.setup import Setup, name_for
from jail.policy.git_logins import LARGEST_CONFIG, cover_for, without_login


def covers(given: Setup, git_dir: str) -> Iterator[Mount]:
    """For a repository of the host's that the jail sees with no private one over it."""
    for config in (f"{each}/config" for each in (git_dir, *layout.module_git_dirs(git_dir))):
        content = os.fsdecode(HOST.read(config, LARGEST_CONFIG) or b"")
        is_named = given.writable.get(config) or hiding.is_hidden(given, config)
        if not is_named and (cleaned := cover_for(content)):
            if not HOST.stat(copy := f"{given.store}/config-{name_for(cleaned)}"):
                HOST.write(copy, os.fsencode(cleaned))
            yield Mount(config, "read", given.in_store(copy))


def needing_stand_in(listed: list[Listed]) -> list[list[str]]:
    """The remotes that would meet an `includeIf` only by losing their login, each without it."""
    conditions = [wildcards.condition_of(row.setting[0]) for row in listed if row.is_outer]
    return [
        [key, bare]
        for key, url in (row.setting for row in listed)
        if is_url(key)
        and (bare := without_login(url)) != url
        and any(wildcards.meets(c, bare) and not wildcards.meets(c, url) for c in conditions)
    ]


def with_stand_ins(values: Settings, needing: Collection[list[str]]) -> Settings:
    return [
        (key, re.sub(r"^https?://", rf"\g<0>{ANY_USER}@", url) if [key, url] in needing else url)
        for key, url in values
    ]


def without_stand_ins(values: Settings) -> Settings:
    """Git also builds a submodule's URL from a remote's."""
    return [(key, re.sub(rf"^(https?://){ANY_USER}@", r"\1", value)) for key, value in values]
