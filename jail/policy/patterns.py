"""The gitignore-style patterns of `hide` and `protect`, parsed. Pure.

pathspec translates one name of a pattern at a time. Its expressions for whole paths miss a
directory with a newline in its name, and take very long on a deep tree with several `**`.
"""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

MAX_STARS = 4  # In one name. Each one more multiplies the time that a hostile name can take.

_WILDCARD = re.compile(r"[*?\[]")
# An escaped character, a set, a run of stars, or an ordinary character.
_TOKEN = r"\\.|\[[!^]?+\]?+[^\[\]\\]*\]|\*+|[^\[\\]"
_SET_OPERATORS = ("--", "&&", "~~", "||")  # Python's `re` reserves these inside a set.


class Glob(NamedTuple):
    """One name of a pattern."""

    text: str
    regex: re.Pattern[str]

    def matches(self, name: str) -> bool:
        """A name such as `[id]` also matches itself."""
        return name == self.text or self.regex.match(name + "/") is not None


class Pattern(NamedTuple):
    negated: bool
    base: str  # The directory before the first wildcard, spelled as a profile's paths are.
    globs: tuple[Glob | None, ...]  # None stands for `**`.
    directories_only: bool

    def matches(self, names: Sequence[str]) -> bool:
        """Whether the globs match the path that these names make below the base."""
        ends = {0}
        for glob in self.globs:
            if glob is None:
                ends = set(range(min(ends, default=len(names) + 1), len(names) + 1))
            else:
                ends = {at + 1 for at in ends if at < len(names) and glob.matches(names[at])}
        return len(names) in ends


def is_pattern(entry: str) -> bool:
    return entry.startswith("!") or _WILDCARD.search(entry) is not None


def escaped(path: str) -> str:
    """`path` as part of a pattern that matches only it."""
    return re.sub(r"[\\*?\[{]", r"\\\g<0>", path)


@functools.lru_cache(maxsize=256)
def parse(entry: str) -> Pattern:
    """Raises ValueError. Unlike in git, a leading slash means the root, and `./` the workspace."""
    text = entry.removeprefix("!")
    if text != text.strip():
        raise ValueError("it starts or ends with white space; remove that, or write [ ]")
    names = text.rstrip("/").split("/")
    if len(names) == 1:
        names = [".", "**", *names]
    plain = 0
    while plain < len(names) - 1 and not _WILDCARD.search(names[plain]):
        plain += 1
    base = re.sub(r"\\(.)", r"\1", "".join(f"{name}/" for name in names[:plain])) or "."
    rest = [name for name in names[plain:] if name not in ("", ".")]
    if ".." in rest or names[-1] in ("", "."):
        raise ValueError("it must end in a name, and have no .. after a wildcard")
    globs: list[Glob | None] = []
    for name in rest:
        if name != "**":
            globs.append(_glob(name))
        elif not globs or globs[-1] is not None:
            globs.append(None)
    return Pattern(entry.startswith("!"), base, tuple(globs), text.endswith("/"))


def _glob(name: str) -> Glob:
    import pathspec  # Here, since it takes longer to import than a jail takes to start.

    tokens = re.findall(_TOKEN, name, re.DOTALL)
    if "".join(tokens) != name:
        raise ValueError(r"a [ or \ is out of place; write a set as [a-z], and \[ for a bracket")
    if sum(token.startswith("*") for token in tokens) > MAX_STARS:
        raise ValueError(f"a name may have at most {MAX_STARS} stars; use fewer")
    if re.search(r"\{.*,.*\}", "".join(token for token in tokens if len(token) == 1)):
        raise ValueError(r"{a,b} is not expanded; give a pattern for each, or write \{ for a brace")
    line = "/" + "".join(map(_portable, tokens)) + "/"
    try:
        (compiled,) = pathspec.GitIgnoreSpec.from_lines([line]).patterns
    except re.error as error:
        raise ValueError(error.msg) from None
    regex = getattr(compiled, "regex", None)
    if regex is None:
        raise ValueError("it can match nothing")
    return Glob(name, regex)


def _portable(token: str) -> str:
    """The spelling that every release of pathspec reads as git does."""
    if token.startswith("*"):
        return "*"
    if token.startswith("[") and any(pair in token for pair in _SET_OPERATORS):
        raise ValueError(f"the set {token} repeats a character")
    if token.startswith("[^"):
        return "[!" + token[2:]
    return token
