"""What several checkpoints together say of the moment of the first."""

import stat
from typing import NamedTuple

from jail.features.checkpoints.storage.store import Checkpoint, Files, Store
from jail.features.stage.api.choice import is_in


class Past(NamedTuple):
    whole: Checkpoint | None  # The first of the whole workspace.
    whole_files: Files
    replaced: Files  # What the applies and undos before it saved. These win over `whole_files`.
    applied_later: Files  # What the applies after it saved, of the paths that it lacks.
    repositories: dict[str, str]
    mode: int | None

    @classmethod
    def of(cls, store: Store, checkpoints: list[Checkpoint]) -> "Past":
        """They come oldest first."""
        whole = next((each for each in checkpoints if each.is_whole), None)
        deciding = [each for each in checkpoints if whole is None or each.id <= whole.id]
        replaced = _earliest(store, [each for each in deciding if not each.is_whole])
        repositories = dict[str, str]()
        for each in deciding:
            for name, digest in each.repositories.items():
                repositories.setdefault(name, digest)
        mode = next((each.mode for each in deciding if each.mode is not None), None)
        if whole is None:
            return cls(None, {}, replaced, {}, repositories, mode)
        files = store.files(whole)
        # Not the later undos: what one of them saved is the damage that it mended.
        applies = [each for each in checkpoints[len(deciding) :] if each.occasion == "apply"]
        later = {path: old for path, old in _earliest(store, applies).items() if path not in files}
        # A directory that an apply had put in place of a file goes, with all that it has.
        were_files = {p for p, old in replaced.items() if old[0] and not stat.S_ISDIR(old[0])}
        files = {path: files[path] for path in files if not is_in(path, were_files)}
        return cls(whole, files, replaced, later, repositories, mode)


def _earliest(store: Store, checkpoints: list[Checkpoint]) -> Files:
    return {path: old for each in reversed(checkpoints) for path, old in store.files(each).items()}
