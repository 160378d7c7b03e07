"""sandbox-runtime's globs as jail's patterns, which match at least as much.

There, a relative glob starts at the workspace even without a slash, `**` crosses directories
even inside a name, and braces, backslashes and a leading `!` are ordinary characters.
"""

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jail.policy import patterns, values


class Denial(NamedTuple):
    key: str
    spelled: str  # As the profile will have it.
    base: str  # On this host, links followed.

    def matches_at_or_above(self, place: str) -> Iterator[str]:
        if not place.startswith(top := self.base.rstrip("/") + "/"):
            return
        names, pattern = place.removeprefix(top).split("/"), patterns.parse(self.spelled)
        for count in range(1, len(names) + 1):
            if pattern.matches(names[:count]):
                yield top + "/".join(names[:count])


def trimmed(path: str) -> str:
    """A trailing `/**` means the directory."""
    return path.removesuffix("/**").rstrip("/") or "/"


def is_glob(path: str) -> bool:
    return re.search(r"[*?\[]", trimmed(path)) is not None


def denials(key: str, paths: Iterable[str], workspace: str, notes: list[str]) -> Iterator[Denial]:
    for path in filter(is_glob, paths):
        try:
            spelled = _spelled(trimmed(path))
            base = os.path.expanduser(patterns.parse(spelled).base)
            base = os.path.realpath(os.path.join(workspace, base))
            if f"{base}/".startswith(("/dev/", "/proc/")):
                raise ValueError("a jail has its own /dev and /proc")
        except ValueError as error:
            raise ValueError(f"cannot express {values.shown(path)} in {key}: {error}") from None
        if "/" not in path and "**" not in path:
            notes.append(
                f"{path} in {key} matches only at the top of the workspace, as in sandbox-runtime; "
                f"for any depth, write **/{path}"
            )
        yield Denial(key, spelled, base)
        if "**/" in spelled:  # Here, `**` stays out of .git unless the pattern names it.
            if key.endswith("denyWrite"):
                notes.append(f"** in {key} does not reach into .git, which git must write")
            else:
                yield Denial(key, spelled.replace("**/", "**/.git/**/", 1), base)


def _spelled(glob: str) -> str:
    glob = re.sub(r"[\\{]", r"\\\g<0>", glob)
    glob = re.sub(r"\[![^\]]*\]", "?", glob)  # git negates this set and sandbox-runtime does not.
    glob = re.sub(r"(?<![^/])\*{2,}(?=[^/*])", "**/*", glob)  # `**.pem`
    glob = re.sub(r"(?<=[^/*])\*{2,}$", "*", glob)  # `secret**`: a match holds all below it.
    if any("**" in name and name != "**" for name in glob.split("/")):
        raise ValueError("** must be a whole name, as in a/**/b")
    return glob if glob.startswith(("/", "~/", "./", "../", "**/")) else f"./{glob}"
