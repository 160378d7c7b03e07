"""`Stage` and `stages`: reviewing, applying and discarding what a jail has not given the host."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from jail import places
from jail.errors import JailError, StageError
from jail.features.audit.storage.recorder import Recorder
from jail.features.git.storage import recovery, review
from jail.features.git.storage.review import Review
from jail.features.stage.owner import events
from jail.features.stage.storage import store
from jail.features.stage.storage.changes import Change
from jail.features.stage.storage.contents import Contents
from jail.features.stage.storage.store import Stored
from jail.plan.rules import ancestors
from jail.policy.options import StrPath

if TYPE_CHECKING:
    from jail.features.checkpoints.storage.store import Checkpoint
    from jail.features.stage.api.choice import Choice
    from jail.features.stage.api.patch import Diff
    from jail.features.stage.api.shown import Shown

Confirm = Callable[[list[Change]], bool]


@dataclass(frozen=True)
class Applied:
    """What `Stage.apply` did. `left` pairs each change that it left out with the reason."""

    applied: list[Change]
    left: list[tuple[Change, str]]
    warnings: list[str] = field(default_factory=list)


class Stage:
    """The changes of one staged jail, or what the live jails of a workspace hold back.

    Make one from `Result.stage`, or with `jail.stages`.
    """

    def __init__(self, id: str) -> None:
        self.id, self._state_dir = id, places.state_dir()
        self._stored: Stored | None = None
        self._told: list[str] = []  # By `discard`, for the command line.
        self._held = recovery.store_named(self._state_dir, id)
        facts: dict[str, Any]
        if self._held:
            self._used_ns = created = int(recovery.last_used(self._held) * 1e9)
            facts = {"workspace": self._held.workspace}
        else:
            self._stored = Stored(self._state_dir, id)
            facts, created = self._stored.facts, self._stored.created_ns
            self._used_ns = facts["began_ns"]
        self._who = facts.get("who") or dict.fromkeys(("agent_id", "task_id", "profile_digest"))
        self.workspace: str = facts["workspace"]
        self.created = datetime.datetime.fromtimestamp(created / 1e9, datetime.UTC)
        self.agent_id: str | None = self._who.get("agent_id")
        self.task_id: str | None = self._who.get("task_id")
        self.command: str | None = facts.get("command")

    def __repr__(self) -> str:
        return f"Stage({self.id!r})"

    @property
    def is_held(self) -> bool:
        """Whether it is what live jails hold back, and no staged jail's work."""
        return self._held is not None

    @property
    def branch(self) -> str | None:
        """The one that its jail has checked out."""
        return review.branch(self._stored.git_store, self.workspace) if self._stored else None

    def _contents(self, *, locked: bool) -> Contents:
        if self._stored:
            return Contents.of_stage(self._stored, locked=locked)
        assert self._held is not None
        return Contents.of_live_jails(Review(self._held, is_closed=False))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Contents]:
        """A stage can be read while its jail is still open."""
        with contextlib.ExitStack() as stack:
            locked = False
            with contextlib.suppress(StageError):
                locked = bool(self._stored and stack.enter_context(self._stored.locked()) is None)
            try:
                contents = self._contents(locked=locked)
                if self._held and contents.review:  # It may have finished for a killed jail.
                    recovery.keep_untold(self._held, *contents.review.told)
                yield contents
            except OSError as error:
                raise self._failure("read", error) from None

    def _failure(self, doing: str, error: OSError) -> StageError:
        if self._stored:
            return self._stored.failure(doing, error)
        return StageError(f"cannot {doing} what is held as {self.id}: {error}")

    def changes(self) -> list[Change]:
        with self._reading() as contents:
            return contents.changes

    def _names(self, paths: Sequence[StrPath]) -> list[str]:
        if isinstance(paths, str):
            raise TypeError("paths is a list")
        if "" in paths:
            raise StageError("a path is empty")
        top = self.workspace
        names = (os.path.normpath(os.path.join(top, path)) for path in paths)
        return ["." if name == top else name.removeprefix(f"{top}/") for name in names]

    def _selected(self, contents: Contents, paths: Sequence[StrPath]) -> list[Change]:
        from jail.features.stage.api.choice import select

        return select(contents.changes, self._names(paths))

    def _diff_lines(self, paths: Sequence[StrPath], *, contents: bool, fold: bool) -> Iterator[str]:
        from jail.features.stage.api import folding, patch

        with self._reading() as found:
            selected, diff = self._selected(found, paths), patch.Diff(found)
            changes, folded = selected, list[str]()
            if fold:
                changes, folded = folding.fold(selected, found, self._names(paths))
            if not contents:
                yield from (*map(diff.summary, changes), *folded)
                return
            with self._noting(found, diff) as note_shown:
                yield from (*map(diff.summary, changes), *folded)
                files = {change.path for change in changes} if fold else set()
                for change in changes:
                    lines = list(diff.body(change, lambda path: path not in files))
                    yield from ("", *lines) if lines else ()
                    note_shown(change)
                for change in set(selected).difference(changes):
                    note_shown(change)

    @property
    def _shown(self) -> "Shown":
        from jail.features.stage.api.shown import Shown

        if self._stored:
            return Shown(self._stored.directory)
        assert self._held is not None
        return Shown(f"{self._held.store}/records")

    def _noting(
        self, contents: Contents, diff: "Diff"
    ) -> contextlib.AbstractContextManager[Callable[[Change], None]]:
        if self._may_change(contents) or self._shown.exists:
            return self._shown.noting(diff)
        return contextlib.nullcontext(lambda _: None)

    def _may_change(self, contents: Contents) -> bool:
        """Whether a command may still write. Another reader can hold a stage's lock too."""
        if self._stored is None or contents.files is None:
            return True
        return not contents.files.is_locked and bool(
            Stored(self._state_dir, self.id).facts.get("is_open")
        )

    def diff(
        self, paths: Sequence[StrPath] = (), *, contents: bool = True, fold: bool = False
    ) -> str:
        """A list of the changes, then a unified diff and the commits. Safe for a terminal.

        With `fold`, files that git ignores take one line, and no file's content is shown twice.
        """
        lines = self._diff_lines(paths, contents=contents, fold=fold)
        return "".join(line + "\n" for line in lines)

    def _patch_lines(self, paths: Sequence[StrPath], say: Callable[[str], None]) -> Iterator[str]:
        """What `apply` would bring in, for `git apply`. `say` is told what the patch lacks."""
        from jail.features.stage.api import git_patch
        from jail.features.stage.api.choice import Choice

        with self._reading() as contents:
            if contents.files is None:
                raise StageError("what a live jail holds back has no patch; see `jail diff`")
            choice = Choice(contents, self._names(paths))
            if self._may_change(contents):  # A patch lacks too much to count as showing a change.
                self._shown.begin()
            yield from git_patch.lines(choice.files, contents.files)
            for change, why in choice.left:
                say(f"left out {change.path}: {why}")
            for caveat in git_patch.caveats(choice.wanted):
                say(caveat)

    def apply(
        self,
        paths: Sequence[StrPath] | None = None,
        *,
        confirm: Confirm | None = None,
        theirs: Sequence[StrPath] = (),
    ) -> Applied:
        """Bring in all changes, or those at and below `paths`. A stage with none left is removed.

        `confirm` is shown what would be applied, and can call it off. Conflicts at and below
        `theirs` are settled for the stage's side.
        """
        if paths is not None and not (paths := paths or theirs):  # A filter has passed nothing.
            return Applied([], [])
        return self._apply(paths or (), confirm, theirs)

    def _apply(
        self,
        paths: Sequence[StrPath],
        confirm: Confirm | None,
        theirs: Sequence[StrPath],
        *,
        is_all_named: bool = False,
        is_kept: bool = False,
    ) -> Applied:
        """With `is_kept`, the caller has made the checkpoint."""
        from jail.features.checkpoints.storage import taking
        from jail.features.stage.api import reasons
        from jail.features.stage.api.choice import Choice

        names = self._names(paths)
        rules: dict[str, Any] = {"theirs": self._names(theirs), "is_all_named": is_all_named}

        def choose(confirmed: set[Change] | None = None) -> tuple[Contents, Choice]:
            """`confirmed` are the changes that the user agreed to, if they were asked."""
            contents = self._contents(locked=True)
            choice = Choice(contents, names, **rules)
            if unseen := self._shown.lacks(contents, choice.wanted):
                choice.mark_left_out((change, reasons.NOT_SHOWN) for change in unseen)
                # The rest alone could be half a rename.
                choice.leave((c, f"held back with {unseen[0].path}") for c in choice.wanted)
            if confirmed is not None:
                choice.leave((c, reasons.NOT_ASKED) for c in choice.wanted if c not in confirmed)
            return contents, choice

        with self._changing("apply"):
            contents, choice = choose()
            if confirm and (shown := choice.wanted):
                if not confirm(shown):
                    declined = [(change, reasons.NOT_CONFIRMED) for change in shown]
                    return Applied([], [*choice.left, *declined])
                contents, choice = choose(set(shown))  # The host may have moved on.
            choice.leave([(change, reasons.UNREADABLE) for change in self._cannot_keep(choice)])
            tried = choice.wanted
            kept = self._keep_replaced(contents, choice) if tried and not is_kept else None
            self._recorder().write_many("apply", events(tried), stage=self.id)
            self._perform(contents, choice, kept)
            if kept:
                taking.note_outcome(kept)
            applied = set(choice.wanted)
            failed = (("medium", "failed", c.path) for c in tried if c not in applied)
            self._recorder().write_many("apply", failed, stage=self.id)
        return Applied(choice.wanted, choice.left, contents.review.told if contents.review else [])

    def _cannot_keep(self, choice: "Choice") -> list[Change]:
        from jail.features.checkpoints.storage import taking

        replacing = (change for change in choice.files if change.action != "added")
        return [change for change in replacing if taking.cannot_keep(self.workspace, change.path)]

    def _keep_replaced(self, contents: Contents, choice: "Choice") -> "Checkpoint":
        from jail.features.checkpoints.storage import taking

        items = [contents.items[change] for change in choice.wanted if change in contents.items]
        inside = f"{self.workspace}/"
        held = (item.file or "" for item in items)
        # A repository that the stage made stays whole, so its new files do.
        new = (
            {os.path.dirname(path) for path in contents.files.new_repositories}
            if contents.files
            else set()
        )
        paths = [
            change.path
            for change in choice.files
            if change.action != "added" or new.isdisjoint((change.path, *ancestors(change.path)))
        ]
        paths += (file.removeprefix(inside) for file in held if file.startswith(inside))
        work_trees = contents.review.work_trees(items) if contents.review else []
        try:
            return taking.of_paths(self.workspace, paths, work_trees, "apply", f"stage {self.id}")
        except OSError as error:
            raise StageError(
                f"cannot keep what stage {self.id} would replace: {error.strerror}; free space on "
                "the state directory's disk, as with `jail prune`"
            ) from None

    def _perform(self, contents: Contents, choice: "Choice", kept: "Checkpoint | None") -> None:
        """The files go first, since a commit must not arrive without them."""
        from jail.features.stage.api import applying, reasons
        from jail.features.stage.storage import undoing

        if self._stored and contents.files:
            applying.perform(self._stored, contents.files, choice)
        items = {
            change: contents.items[change] for change in choice.wanted if change in contents.items
        }
        if items and contents.review:
            failed = contents.review.send(items.values())
            choice.mark_left_out((c, failed[c.path]) for c in items if c.path in failed)
            sent = ((change, items[change]) for change in choice.wanted if change in items)
            declined = [change for change, item in sent if item.is_declined and item.is_declined()]
            choice.mark_left_out((change, reasons.KEPT) for change in declined)
        if self._stored and contents.files:
            has_more = items and review.is_waiting(self._stored.git_store)
            if choice.is_everything and not has_more:
                self._stored.remove()
            elif kept:
                undoing.set_aside(self._stored, kept.id, choice.finished_paths, choice.files)
        elif choice.is_everything:
            self._shown.forget()

    def discard(self) -> None:
        """Throw it away. An `apply` that was killed half way is taken back first."""
        self._remove()
        self._recorder().write("discard", "low", "discarded", self.workspace, stage=self.id)

    def _remove(self) -> None:
        """Before any record, since a full disk is one reason to discard."""
        with self._changing("discard"):
            if self._stored:
                with contextlib.suppress(JailError, OSError):  # Even an unreadable one must go.
                    self._told = review.hints_for_discard(self._stored.git_store)
                self._stored.remove()
            elif self._held:
                (held := Review(self._held, is_closed=False)).discard()
                self._told = held.told
                self._shown.forget()

    @property
    def _set_aside(self) -> list[str]:
        return self._stored.set_aside if self._stored else []

    @contextlib.contextmanager
    def _changing(self, doing: str) -> Iterator[None]:
        from jail.features.stage.storage import transaction

        try:
            with self._stored.locked() if self._stored else contextlib.nullcontext():
                if self._stored:
                    transaction.settle(self._stored)
                yield
        except OSError as error:
            raise self._failure(doing, error) from error

    def _recorder(self) -> Recorder:
        return Recorder(self._state_dir, self._who)


def stages(workspace: StrPath | None = None) -> list[Stage]:
    """The stages of one workspace, or of all. The one that a jail opened last comes first.

    After them comes what live jails hold back.
    """
    state_dir, found = places.state_dir(), []
    held = (
        given.id
        for given in recovery.stores(state_dir)
        if review.is_waiting(given.store) and given.is_in_place
    )
    for stage_id in (*store.ids(state_dir), *held):
        with contextlib.suppress(StageError):  # Still being made, or just removed.
            found.append(Stage(stage_id))
    wanted = None if workspace is None else os.path.realpath(workspace)
    found = [stage for stage in found if wanted in (None, stage.workspace)]
    found = [stage for stage in found if not (stage._stored and stage._stored.is_spare)]
    return sorted(found, key=lambda stage: (stage.is_held, -stage._used_ns))
