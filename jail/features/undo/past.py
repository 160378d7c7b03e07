"""What several checkpoints together say of the moment of the first."""

import stat
from typing import NamedTuple

from jail.features.checkpoints.storage.store import Checkpoint, Files, Store
from jail.features.stage.api.choice import is_in


class Past(NamedTuple):
    whole: Checkpoint | None  # The first of the whole workspace.
    whole_files: Files
    replaced: Files  # What applies and undos saved. These win over `whole_files`.
    repositories: dict[str, str]
    mode: int | None

    @classmethod
    def of(cls, store: Store, checkpoints: list[Checkpoint]) -> "Past":
        """They come oldest first."""
        count = next((n for n, each in enumerate(checkpoints, 1) if each.is_whole), None)
        deciding, replaced, repositories = checkpoints[:count], Files(), dict[str, str]()
        for each in deciding:
            for name, digest in each.repositories.items():
                repositories.setdefault(name, digest)
            if not each.is_whole:
                replaced = store.files(each) | replaced
        mode = next((each.mode for each in deciding if each.mode is not None), None)
        if count is None:
            return cls(None, {}, replaced, repositories, mode)
        whole, files = deciding[-1], store.files(deciding[-1])
        replaced = _replaced_but_unsaved(store, whole, files, checkpoints[count:]) | replaced
        # A directory that an apply had put in place of a file goes, with all that it has.
        no_directories = {p for p, (kind, _) in replaced.items() if kind and not stat.S_ISDIR(kind)}
        files = {path: files[path] for path in files if not is_in(path, no_directories)}
        return cls(whole, files, replaced, repositories, mode)


def _replaced_but_unsaved(
    store: Store, whole: Checkpoint, files: Files, later: list[Checkpoint]
) -> Files:
    """Ignored files, which only the applies that changed or added them have saved."""
    first, left_out = Files(), set(store.get_json(whole.left_out))
    for each in (each for each in later if not each.is_whole):
        first = store.files(each) | first
    return {
        path: (mode, digest)
        for path, (mode, digest) in first.items()
        if path not in files and (not mode or is_in(path, left_out))
    }
