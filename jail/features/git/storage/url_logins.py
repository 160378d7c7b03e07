"""The logins in the URLs of a repository's remotes, which a private repository does not get."""

import re
from collections.abc import Collection

from jail.features.git.storage import wildcards
from jail.features.git.storage.settings import ANY_USER, Listed, Settings, is_url, without_login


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
