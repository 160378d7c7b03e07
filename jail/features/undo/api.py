"""Putting a workspace back as a checkpoint has it.

The files go into a stage, so they are shown and applied as any others, in one transaction.
"""

import contextlib
import os
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from jail.errors import JailError
from jail.features.checkpoints.storage import listing, taking
from jail.features.checkpoints.storage.store import Checkpoint, Files, Store, digest_of
from jail.features.git.storage import hosts_own, layout, planted, state, vetting
from jail.features.stage.api.choice import is_in
from jail.features.stage.api.stages import Applied, Stage
from jail.features.stage.storage import undoing
from jail.features.stage.storage.store import Stored
from jail.features.undo.new_files import IS_NEW_REPOSITORY, NewFiles
from jail.features.undo.past import Past
from jail.linux.opened_directories import OpenedDirectories
from jail.linux.tree import Tree, is_unsearchable
from jail.plan.rules import ancestors, within

_SET_ID = stat.S_ISUID | stat.S_ISGID  # A stage brings neither.


def find(store: Store, wanted: str | None, paths: Sequence[str]) -> Checkpoint:
    """Without an id, the one from before the latest jail, apply or undo that concerns `paths`."""
    for each in store.checkpoints():
        if wanted is not None:
            if each.id == wanted:
                return each
        elif each.occasion != "work" and (each.is_whole or _speaks_of(store.files(each), paths)):
            return each
    if wanted is not None:
        raise JailError(f"{store.workspace} has no checkpoint {wanted!r}; see `jail checkpoints`")
    raise JailError(
        f"{store.workspace} has no checkpoint{' of those paths' * bool(paths)}; a jail keeps one "
        "of its workspace with --checkpoint, and -w names another workspace"
    )


def before(store: Store, later: Checkpoint) -> Checkpoint | None:
    """That of the jail, apply or undo that came before."""
    return next((c for c in store.checkpoints() if c.id < later.id and c.occasion != "work"), None)


def onwards_from(store: Store, first: Checkpoint) -> list[Checkpoint]:
    """The oldest first. Those of applies and undos have only the files that they replaced."""
    return [each for each in store.checkpoints() if each.id >= first.id][::-1]


def _speaks_of(files: Files, paths: Collection[str]) -> bool:
    return all(path == "." or any(within(each, path) for each in files) for path in paths)


class Undo:
    def __init__(self, store: Store, checkpoints: list[Checkpoint], paths: Sequence[str]) -> None:
        """The first checkpoint that has a path decides it.

        With `paths`, only the files at or below them go back. Call `plan` first.
        """
        self._store, self._paths, self._id = store, set(paths) - {"."}, checkpoints[0].id
        self._checkpoints = checkpoints
        self._past = past = Past.of(store, checkpoints)
        self._then = past.whole_files | past.replaced
        self._setup = hosts_own.setup_for(store.workspace, past.whole and past.whole.account)
        self._host = Tree(store.workspace)
        self.notes: list[str] = []  # What stays as it is, and why.
        self.lost: list[str] = []  # What should come back, and cannot.
        self._repositories = {
            os.path.normpath(f"{store.workspace}/{name}"): digests
            for name, digests in past.repositories.items()
        }
        self._opened = OpenedDirectories()
        self._files: Files = {}  # What is to go back, as the checkpoint has it.
        self._returns: dict[str, state.Return] = {}  # The same for each repository.
        self._top_mode: int | None = None
        self._new: list[str] = []
        self._as_they_were: set[str] = set()  # What an apply changed, but needs no change now.
        self._reverted: Files = {}  # What later applies changed among the files that would stay.

    @contextlib.contextmanager
    def plan(self) -> Iterator[None]:
        """Find what differs. Until the block ends, directories that a command closed are open."""
        mode, saved = stat.S_IMODE(os.stat(self._host.top).st_mode), self._past.mode
        self._top_mode = saved if saved != mode and not self._paths else None
        with self._opened:
            self._open_up()
            self._returns = {} if self._paths else dict(self._ways_back())
            self._files = self._differing()
            yield

    def _open_up(self) -> None:
        """Not one that was closed at the checkpoint, since all its files would pass for new."""
        above = {directory for path in self._then for directory in ancestors(path)}
        no_files = (path for path, (mode, _) in self._then.items() if not stat.S_ISREG(mode))
        for path in sorted({"", *above, *no_files}):
            with contextlib.suppress(OSError):
                found = os.lstat(whole := self._absolute(path))
                was_closed = is_unsearchable(self._then.get(path, (0, ""))[0])
                if is_unsearchable(found.st_mode) and not was_closed:
                    self._opened.open(whole)

    def _absolute(self, path: str) -> str:
        return self._host.below(path).top

    @property
    def is_empty(self) -> bool:
        return not self._files and not self._returns and self._top_mode is None

    def no_longer_ignored(self) -> list[str]:
        """Call after `run`. The new files that stay because an undone `.gitignore` hid them."""
        if not (self._past.whole and ".gitignore" in map(os.path.basename, self._files)):
            return []
        with (again := Undo(self._store, self._checkpoints, [])).plan():
            return sorted(filter(self._is_chosen, again._new))

    def _ways_back(self) -> Iterator[tuple[str, state.Return]]:
        tops, done = list(self._repositories), set()
        for top, digests in self._repositories.items():
            if (git := hosts_own.git_in(self._setup, top)) is None:
                dot_git = os.path.relpath(f"{top}/.git", self._host.top)
                if dot_git not in self._then and dot_git not in self._past.applied_later:
                    self.lost.append(
                        f"{top} has no repository any more, so only its files come back"
                    )
                continue
            common = layout.common_dir_of(git_dir := git.env["GIT_DIR"])
            git = planted.git_to_write(self._setup, git_dir, top, top)
            load = self._store.get_json
            steps = [(load(before), load(after) if after else None) for before, after in digests]
            way = state.way_back(self._setup, git, steps, tops, with_shared=common not in done)
            done.add(common)
            self.lost += (f"git has pruned what {name} had in {top}" for name in way.lost)
            self.lost += (f"{key} of {top} had a login, so it was not saved" for key in way.unsaved)
            if way.has_changes:
                yield top, way

    def _differing(self) -> Files:
        wanted = self._without_applied_clones(self._past.replaced)
        if whole := self._past.whole:
            self._find_new_and_reverted()
            absent = dict.fromkeys(self._new, (0, ""))
            wanted = self._past.whole_files | self._reverted | absent | wanted
            self._tell_of_unsaved(whole)
        for path in self._paths:
            if not _speaks_of(wanted, [path]):
                raise JailError(f"checkpoint {self._id} says nothing of {path}")
        chosen = filter(self._is_chosen, wanted)
        files = {path: wanted[path] for path in chosen if not self._is_as(path, *wanted[path])}
        applied = (p for c in self._checkpoints if not c.is_whole for p in self._store.files(c))
        self._as_they_were = set(filter(self._is_chosen, applied)) - files.keys()
        for path in [path for path in files if self._is_in_the_way(path, files)]:
            del files[path]
            self.lost.append(f"{path} cannot come back: it is a directory with files that stay")
        for path in [path for path in files if self._is_stale_pointer(path, *files[path])]:
            del files[path]
            top = os.path.dirname(path)
            self.lost.append(f"{top} is no worktree any more, so only its files come back")
        return files

    def _is_stale_pointer(self, path: str, mode: int, digest: str) -> bool:
        """Whether it is the `.git` of a worktree that has since been moved or pruned."""
        if os.path.basename(path) != ".git" or not stat.S_ISREG(mode):
            return False
        top, text = os.path.dirname(self._absolute(path)), os.fsdecode(self._store.get(digest))
        git_dir = os.path.normpath(os.path.join(top, text.removeprefix("gitdir: ").rstrip("\r\n")))
        is_worktree = layout.common_dir_of(git_dir) != git_dir
        return is_worktree and vetting.work_tree_named_by(self._setup, git_dir) != top

    def _is_in_the_way(self, path: str, files: Files) -> bool:
        """Whether a file or link would replace a directory, and with it what is not to go."""
        mode = files[path][0]
        if not mode or stat.S_ISDIR(mode) or self._host.kind(path) != "directory":
            return False
        inside = (each for each, found in self._host.walk(path) if not stat.S_ISDIR(found.st_mode))
        return any(each not in files for each in inside)

    def _is_as(self, path: str, mode: int, digest: str) -> bool:
        found, real_modes = self._host.stat(path), self._opened.real_modes
        if found is None or (real_modes.get(self._absolute(path), found.st_mode) ^ mode) & ~_SET_ID:
            return found is None and mode == 0
        if stat.S_ISLNK(mode):
            return os.fsencode(self._host.link(path)) == self._store.get(digest)
        if not stat.S_ISREG(mode):
            return True
        with contextlib.suppress(OSError), self._host.open(path) as file:
            return digest_of(file.fileno()) == digest
        return False

    def _find_new_and_reverted(self) -> None:
        past, new = self._past, NewFiles(self._setup, self._store, self._past)
        self._new = [path for path in new.find(self._opened) if path not in past.replaced]
        self._tell_what_stays(new.notes)
        too_deep = filter(self._is_chosen, new.too_deep)
        self.lost += (f"{path} lies too deep to be removed" for path in too_deep)
        later = self._without_applied_clones(past.applied_later)
        existed = {path: old for path, old in later.items() if old[0]}
        # A new file goes, or stays gone, whatever an apply has made of it.
        skipped = {*self._new, *past.replaced, *(existed.keys() - new.would_stay(existed))}
        self._reverted = {path: later[path] for path in later.keys() - skipped}

    def _tell_what_stays(self, reasons: dict[str, str]) -> None:
        self.notes += (
            f"{path} stays: {reasons[path]}" for path in filter(self._is_chosen, reasons)
        )

    def _tell_of_unsaved(self, whole: Checkpoint) -> None:
        unsaved = (path for path in whole.too_large if path not in self._past.replaced)
        for path in filter(self._is_chosen, unsaved):
            is_missed = not os.path.lexists(self._absolute(path))
            if path in self._reverted:  # What counts is whether it was there before the apply.
                is_missed = not self._reverted[path][0]
            why = "lay too deep" if listing.is_too_deep(path) else "was too large"
            (self.lost if is_missed else self.notes).append(f"{path} {why} to keep")

    def _is_chosen(self, path: str) -> bool:
        return not self._paths or is_in(path, self._paths)

    def _without_applied_clones(self, then: Files) -> Files:
        """One that came with a held directory was applied file by file. It stays, as others do."""
        heads = (path for path in then if path.endswith("/.git/HEAD") and not then[path][0])
        tops = {path.removesuffix("/.git/HEAD") for path in heads if self._host.stat(path)}
        self._tell_what_stays(dict.fromkeys(tops, IS_NEW_REPOSITORY))
        return {path: then[path] for path in then if not is_in(path, tops)}

    def run(self, review: Callable[[Iterator[str]], bool]) -> Applied | None:
        """`review` is given the diff, and can call it off. Then it returns None."""
        undone = [each.id for each in self._checkpoints]
        with undoing.followers(self._setup.state_dir, undone) as followers:
            return self._run(review, followers)

    def _run(
        self, review: Callable[[Iterator[str]], bool], followers: list[undoing.Follower]
    ) -> Applied | None:
        facts = {"workspace": self._host.top, "executed": (), "who": None, "command": "jail undo"}
        stored, lock = Stored.create(self._setup.state_dir, os.urandom(6).hex(), facts, None)
        stage = Stage(stored.id)
        try:
            with lock:
                self._fill(Tree(os.path.realpath(stored.upper)))
            changed = [change.path for change in stage.changes()]
            if not review(self._lines(stage)):
                return None
            modes = self._real_modes({*changed, *self._files})
            about = f"to {self._id}"
            kept = taking.of_paths(self._host.top, changed, self._returns, "undo", about, modes)
            done = stage._apply((), None, (), is_all_named=True, is_kept=True)
            for path in self._files:
                self._opened.real_modes.pop(self._absolute(path), None)
            for way in self._returns.values():
                way.take(self._setup)
            if self._top_mode is not None:
                self._opened.real_modes.pop(self._host.top, None)
                os.chmod(self._host.top, self._top_mode)
            back = {*changed, *self._as_they_were} - {change.path for change, _ in done.left}
            kept = kept._replace(undone=[self._id, self._store.put_json(sorted(back))])
            self._store.amend(kept)
            taking.note_outcome(kept)
            for each in followers:
                each.follow(kept.id, back, {c.id: self._as_in(c, back) for c in self._checkpoints})
            return done
        finally:
            if os.path.exists(stored.directory):
                stage._remove()

    def _as_in(self, checkpoint: Checkpoint, paths: set[str]) -> set[str]:
        saved = {} if checkpoint.is_whole else self._store.files(checkpoint)
        return {path for path in paths & saved.keys() if self._is_as(path, *saved[path])}

    def _real_modes(self, paths: Iterable[str]) -> dict[str, int]:
        """Of those that are opened up, and of the workspace itself if its mode is to change."""
        real, top = self._opened.real_modes, self._host.top
        modes = {path: real[whole] for path in paths if (whole := self._absolute(path)) in real}
        return (
            modes if self._top_mode is None else modes | {"": real.get(top, os.stat(top).st_mode)}
        )

    def _lines(self, stage: Stage) -> Iterator[str]:
        yield from stage._diff_lines((), contents=True, fold=False)
        for path, mode in sorted(self._real_modes(self._files).items()):
            if path:
                yield f"{path}/ is shown opened up. Its mode until now is {stat.S_IMODE(mode):o}."
        if self._top_mode is not None:
            yield from ("", f"The workspace itself gets the mode {self._top_mode:o} again.")
        for top, way in self._returns.items():
            yield from ("", f"In {os.path.relpath(f'{top}/.git', self._host.top)}:")
            yield from (f" {line}" for line in way.lines())

    def _fill(self, upper: Tree) -> None:
        """As overlayfs would have recorded these changes."""
        files = self._files | dict.fromkeys(self._emptied(), (0, ""))
        needed = {above for path in files if files[path][0] for above in ancestors(path)}
        stays = {
            p for p in files if not files[p][0] and (p in needed or self._holds_more(p, files))
        }
        files = {path: files[path] for path in files.keys() - stays}
        modes = {"": os.stat(upper.top).st_mode}  # It has the workspace's, which may be read-only.
        os.chmod(upper.top, 0o700)
        for path, (mode, digest) in sorted(files.items()):
            if any(
                above in files and not stat.S_ISDIR(files[above][0]) for above in ancestors(path)
            ):
                continue
            for above in ancestors(path):
                found = self._host.stat(above)
                is_there = found and stat.S_ISDIR(found.st_mode)
                saved = self._then.get(above, (0, ""))[0]
                saved = saved if stat.S_ISDIR(saved) else 0o755
                modes.setdefault(above, found.st_mode if found and is_there else saved)
            upper.make_directory(path if stat.S_ISDIR(mode) else os.path.dirname(path))
            if stat.S_ISDIR(mode):
                modes[path] = mode
            elif stat.S_ISLNK(mode):
                upper.write(path, self._store.get(digest), mode)
            elif stat.S_ISREG(mode):
                with upper.create(path) as file:
                    self._store.copy_out(digest, file.fileno())
                    os.fchmod(file.fileno(), stat.S_IMODE(mode))
            elif mode == 0:
                with upper.parent(path) as (directory, name):
                    os.mknod(name, stat.S_IFCHR, 0, dir_fd=directory)
        for path in sorted(modes, reverse=True):
            upper.chmod(path, stat.S_IMODE(modes[path]))

    def _emptied(self) -> list[str]:
        """The directories that only the files which go have needed."""
        if not self._past.whole:
            return []
        present = (path for path, (mode, _) in self._then.items() if mode)
        kept = {above for path in present for above in (path, *ancestors(path))}
        going = {
            above
            for path, (mode, _) in self._files.items()
            if not mode and path not in self._reverted  # An apply saves its new directories.
            for above in ancestors(path)
        }
        return list(going - kept - self._files.keys())

    def _holds_more(self, path: str, files: Files) -> bool:
        return any(files.get(each, (1,))[0] for each, _ in self._host.walk(path))
