"""Noticing that a protected file which the host executes has changed while a jail was open.

When the host replaces one it is briefly uncovered, and a command that opened it then can write to
it later. Nobody can tell who wrote what, so the user is told of each change that matters.
"""

import os
from collections.abc import Iterable, Iterator

from jail.features.covers.messages import Cover
from jail.plan.host import Host
from jail.plan.plan import Plan
from jail.plan.rules import Rank
from jail.protocol.spec import CoverKind

_GIT_CONFIGS = ("config", "config.worktree")
_MOST_BYTES = 1 << 20


class ExecutedFiles:
    def __init__(self, plan: Plan, covers: Iterable[Cover]) -> None:
        self._state_dir = plan.host.state_dir
        self._paths = {
            cover.source
            for cover in covers
            if cover.kind == CoverKind.PROTECT
            and (rule := plan.rules.get(cover.target))
            and rule.rank == Rank.SAFEGUARD
        }
        configs = (path for path in self._paths if os.path.basename(path) in _GIT_CONFIGS)
        self._contents = {path: _read(path) for path in configs}
        self._host_has_edited = False

    def changed(self, restored: Iterable[Cover]) -> Iterator[tuple[str, str]]:
        """Each path among these covers that now makes the host run something else, and how."""
        self._host_has_edited = True
        for path in self._paths.intersection(cover.source for cover in restored):
            if os.path.isdir(path):
                yield path, "it was replaced"
            else:
                yield from self._compare(path)

    def changed_again(self) -> Iterator[tuple[str, str]]:
        """The same for git's configs, and for the files that were replaced earlier."""
        for path in list(self._contents) if self._host_has_edited else ():
            yield from self._compare(path)

    def _compare(self, path: str) -> Iterator[tuple[str, str]]:
        before, self._contents[path] = self._contents.get(path), _read(path)
        after = self._contents[path]
        if before == after and len(after) < _MOST_BYTES:
            return
        if before is None or os.path.basename(path) not in _GIT_CONFIGS or before == after:
            yield path, "it changed"
            return
        old, new = self._settings(before), self._settings(after)
        if keys := sorted(key for key in new if new[key] != old.get(key)):
            yield path, f"what git executes changed ({', '.join(keys)[:200]})"

    def _settings(self, config: bytes) -> dict[str, tuple[str, ...]]:
        """Git reads a copy, which no command can change between two looks."""
        import tempfile

        from jail.features.git.plan.settings import executing_settings

        with tempfile.NamedTemporaryFile(dir=self._state_dir, prefix="git-config.") as copy:
            copy.write(config)
            copy.flush()
            return executing_settings(copy.name)


def _read(path: str) -> bytes:
    """A link in the file's place counts as a change."""
    return b"\0link" if os.path.islink(path) else Host().read(path, _MOST_BYTES)
