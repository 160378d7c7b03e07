"""What several checkpoints together say of the moment of the first."""

import stat
from typing import NamedTuple

from jail.features.checkpoints.storage.store import Birth, Checkpoint, Files, Store
from jail.features.stage.api.choice import is_in


class Past(NamedTuple):
    whole: Checkpoint | None  # The first of the whole workspace.
    whole_files: Files
    replaced: Files  # What the applies and undos before it saved. These win over `whole_files`.
    applied_later: Files  # What the applies after it saved, of the paths that it lacks.
    ignored_later: set[str]  # Those that git ignored when an apply or undo after it saved them.
    births: list[Birth]  # Of the files that those saved.
    repositories: dict[str, list[tuple[str, str | None]]]  # The digests of each one's `Step`s.
    mode: int | None

    @classmethod
    def of(cls, store: Store, checkpoints: list[Checkpoint]) -> "Past":
        """They come oldest first."""
        whole = next((each for each in checkpoints if each.is_whole), None)
        deciding = [each for each in checkpoints if whole is None or each.id <= whole.id]
        replaced, repositories = Files(), dict[str, list[tuple[str, str | None]]]()
        for each in deciding:
            if not each.is_whole:
                replaced = store.files(each) | replaced
            for name, digest in each.repositories.items():
                after = (each.repositories_after or {}).get(name)
                repositories.setdefault(name, []).append((digest, after))
        mode = next((each.mode for each in deciding if each.mode is not None), None)
        if whole is None:
            return cls(None, {}, replaced, {}, set(), [], repositories, mode)
        files, rest = store.files(whole), checkpoints[len(deciding) :]
        saved, partial = _of_standing_applies(store, rest), [c for c in rest if not c.is_whole]
        ignored = {path for each in partial for path in store.get_json(each.left_out)}
        births = [Birth(*row) for c in partial if c.births for row in store.get_json(c.births)]
        leaves = _files_and_links(files | replaced)  # Nothing may come back below these.
        later = {
            path: (mode, digest)
            for path, (mode, digest) in saved.items()
            if path not in files and not (mode and is_in(path, leaves))
        }
        # A directory that an apply had put in place of a file goes, with all that it has.
        were_files = _files_and_links(replaced)
        files = {path: files[path] for path in files if not is_in(path, were_files)}
        return cls(whole, files, replaced, later, ignored, births, repositories, mode)


def _files_and_links(files: Files) -> set[str]:
    return {path for path, (mode, _) in files.items() if mode and not stat.S_ISDIR(mode)}


def _of_standing_applies(store: Store, checkpoints: list[Checkpoint]) -> Files:
    """Each path as it was before the first apply that no undo has taken back."""
    saved, saved_at = Files(), dict[str, Files]()
    for each in checkpoints:
        saved_at[each.id] = saved
        if each.occasion == "apply":
            saved = store.files(each) | saved
        elif each.undone:
            target, undone = each.undone[0], set(store.get_json(each.undone[1]))
            then = next((files for at, files in saved_at.items() if at >= target), saved)
            saved = {path: saved[path] for path in saved.keys() - undone}
            saved |= {path: then[path] for path in then.keys() & undone}
    return saved
