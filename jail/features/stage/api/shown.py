"""What `jail diff` has shown of a jail that could go on writing. `apply` brings in nothing else."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator

from jail.features.git.storage import setup
from jail.features.stage.api import patch
from jail.features.stage.storage.changes import Change
from jail.features.stage.storage.contents import Contents
from jail.linux import atomic


class Shown:
    """The record lasts until all that waits has been applied or discarded."""

    def __init__(self, directory: str) -> None:
        self._file = f"{directory}/shown.json"

    @property
    def exists(self) -> bool:
        return os.path.exists(self._file)

    def _load(self) -> dict[str, str]:
        return dict(setup.load(self._file).get("changes", {}))

    def _save(self, versions: dict[str, str]) -> None:
        record = json.dumps({"version": setup.VERSION, "changes": versions})
        atomic.write(self._file, record.encode(), make_directory=False)

    def begin(self) -> None:
        """From now on, `apply` leaves out whatever has not been noted."""
        if not self.exists:
            self._save({})

    @contextlib.contextmanager
    def noting(self, diff: patch.Diff) -> Iterator[Callable[[Change], None]]:
        """Call what it gives after each change has been shown. The reader may stop at any line."""
        self.begin()
        versions = self._load()
        try:
            yield lambda change: versions.update({_key(change): diff.version(change)})
        finally:
            self._save(versions)

    def lacks(self, contents: Contents, changes: Iterable[Change]) -> list[Change]:
        """Those that no diff has shown as they now are. Empty if there is no record."""
        if not self.exists:
            return []
        versions, diff = self._load(), patch.Diff(contents)
        return [change for change in changes if versions.get(_key(change)) != diff.version(change)]

    def forget(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._file)


def _key(change: Change) -> str:
    """A path whose kind has changed has two changes."""
    return f"{change.action} {change.path}"
