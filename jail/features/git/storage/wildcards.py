"""The patterns of git's `includeIf` conditions."""

import re
from collections.abc import Iterator

from jail.linux import libc

ANYTHING = "/**/*"  # Below a directory.
_BY_URL = "hasconfig:remote.*.url:"


def condition_of(key: str) -> str:
    return key.removeprefix("includeif.").removesuffix(".path")


def meets(condition: str, url: str) -> bool:
    """Whether a remote with this URL makes it hold. Git matches a URL as it does a path."""
    pattern = condition.removeprefix(_BY_URL)
    return pattern != condition and "" in rests_below(f"/{url}", f"/{pattern}", ignores_case=False)


def rests_below(directory: str, pattern: str, *, ignores_case: bool) -> list[str]:
    """A `gitdir:` pattern matches a path in `directory` if one of these matches the rest of it."""
    fold = str.lower if ignores_case else str

    def after(name: str, parts: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        if parts[:1] == ("**",):
            yield parts
            yield from after(name, parts[1:])
        elif parts and libc.fnmatch(fold(parts[0]), fold(name)):
            yield parts[1:]

    whole = re.sub(r"/(\*\*+)?$", ANYTHING, pattern if pattern.startswith("/") else f"**/{pattern}")
    rests = {tuple(re.sub(r"(^|/)\*\*+(/\*\*+)*(?=/)", r"\1**", whole).split("/"))}
    for name in directory.rstrip("/").split("/"):
        rests = {rest for parts in rests for rest in after(name, parts)}
    return sorted("/".join(("", *rest)) for rest in rests)
