"""`Stage` and `stages`: reviewing, applying and discarding what a staged jail did."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from jail import places
from jail.errors import StageError
from jail.features.audit.storage.recorder import Recorder
from jail.features.stage.owner import events
from jail.features.stage.storage import store
from jail.features.stage.storage.changes import Change, Comparison
from jail.features.stage.storage.store import Stored
from jail.policy.options import StrPath


@dataclass(frozen=True)
class Applied:
    """What `Stage.apply` did. `left` pairs each change that it left out with the reason."""

    applied: list[Change]
    left: list[tuple[Change, str]]


class Stage:
    """The changes of one staged jail. Make one from `Result.stage`, or with `jail.stages`."""

    def __init__(self, id: str) -> None:
        self._stored = Stored(places.state_dir(), id)
        facts = self._stored.facts
        self.id = id
        self.workspace: str = facts["workspace"]
        self.created = datetime.datetime.fromtimestamp(self._stored.created_ns / 1e9, datetime.UTC)
        self.agent_id: str | None = (facts["who"] or {}).get("agent_id")
        self.task_id: str | None = (facts["who"] or {}).get("task_id")

    def __repr__(self) -> str:
        return f"Stage({self.id!r})"

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Comparison]:
        """A stage can be read while its jail is still open."""
        with contextlib.ExitStack() as stack:
            try:
                locked = stack.enter_context(self._stored.locked()) is None
            except StageError:
                locked = False
            yield Comparison(self._stored, locked=locked)

    def changes(self) -> list[Change]:
        with self._reading() as trees:
            return trees.changes()

    def _names(self, paths: Sequence[StrPath]) -> list[str]:
        if isinstance(paths, str):
            raise TypeError("paths is a list")
        top = self.workspace
        return [os.path.relpath(os.path.join(top, path), top) for path in paths]

    def _selected(self, trees: Comparison, paths: Sequence[StrPath]) -> list[Change]:
        from jail.features.stage.api.choice import select

        return select(trees.changes(), self._names(paths))

    def _diff_lines(self, paths: Sequence[StrPath], *, contents: bool, fold: bool) -> Iterator[str]:
        from jail.features.stage.api import folding, patch

        with self._reading() as trees:
            changes, folded = self._selected(trees, paths), list[str]()
            if fold:
                changes, folded = folding.fold(changes, trees, self.workspace, self._names(paths))
            yield from (patch.summary(change, trees) for change in changes)
            yield from folded
            shown: dict[int, str] = {}
            for change in changes if contents else ():
                if lines := list(patch.unified(change, trees, shown)):
                    yield from ("", *lines)

    def diff(
        self, paths: Sequence[StrPath] = (), *, contents: bool = True, fold: bool = False
    ) -> str:
        """A list of the changes, then a unified diff of the text files. Safe for a terminal.

        With `fold`, git's own files and those that it ignores take a line each.
        """
        lines = self._diff_lines(paths, contents=contents, fold=fold)
        return "".join(line + "\n" for line in lines)

    def _patch_lines(self, paths: Sequence[StrPath], say: Callable[[str], None]) -> Iterator[str]:
        """What `apply` would bring in, for `git apply`. `say` is told what the patch lacks."""
        from jail.features.stage.api import git_patch
        from jail.features.stage.api.choice import Choice

        with self._reading() as trees:
            choice = Choice(trees, self._names(paths))
            try:
                yield from git_patch.lines(choice.wanted, trees)
            except OSError as error:
                raise self._stored.failure("read", error) from None
            for change, why in choice.left:
                say(f"left out {change.path}: {why}")
            for caveat in git_patch.caveats(choice.wanted):
                say(caveat)

    def apply(
        self,
        paths: Sequence[StrPath] = (),
        *,
        confirm: Callable[[list[Change]], bool] | None = None,
    ) -> Applied:
        """Bring in all changes, or those at and below `paths`. A stage with none left is removed.

        `confirm` is shown what would be applied, and can call it off.
        """
        from jail.features.stage.api import applying, reasons
        from jail.features.stage.api.choice import Choice
        from jail.features.stage.storage import resuming

        names = self._names(paths)
        with self._changing("apply"):
            trees = Comparison(self._stored, locked=True)
            choice = Choice(trees, names)
            if confirm and choice.wanted:
                shown = choice.wanted
                if not confirm(shown):
                    declined = [(change, reasons.NOT_CONFIRMED) for change in shown]
                    return Applied([], [*choice.left, *declined])
                trees = Comparison(self._stored, locked=True)  # The host may have moved on.
                choice = Choice(trees, names, confirmed=set(shown))
            tried = choice.wanted
            self._recorder().write_many("apply", events(tried), stage=self.id)
            applying.perform(self._stored, trees, choice)
            applied = set(choice.wanted)
            failed = (("medium", "failed", c.path) for c in tried if c not in applied)
            self._recorder().write_many("apply", failed, stage=self.id)
            if choice.is_everything:
                self._stored.remove()
            else:
                resuming.drop(trees.staged, choice.finished_paths)
        return Applied(choice.wanted, choice.left)

    def discard(self) -> None:
        """Throw the stage away. An `apply` that was killed half way is taken back first."""
        with self._changing("discard"):
            self._stored.remove()  # First, since a full disk is one reason to discard.
        self._recorder().write("discard", "low", "discarded", self.workspace, stage=self.id)

    @contextlib.contextmanager
    def _changing(self, doing: str) -> Iterator[None]:
        from jail.features.stage.storage import transaction

        try:
            with self._stored.locked():
                transaction.settle(self._stored)
                yield
        except OSError as error:
            raise self._stored.failure(doing, error) from error

    def _recorder(self) -> Recorder:
        who = self._stored.facts["who"] or dict.fromkeys(("agent_id", "task_id", "profile_digest"))
        return Recorder(self._stored.state_dir, who)


def stages(workspace: StrPath | None = None) -> list[Stage]:
    """The stages of one workspace, or of all. The one that a jail opened last comes first."""
    found = []
    for stage_id in store.ids(places.state_dir()):
        with contextlib.suppress(StageError):  # Still being made, or just removed.
            found.append(Stage(stage_id))
    wanted = None if workspace is None else os.path.realpath(workspace)
    found = [stage for stage in found if wanted in (None, stage.workspace)]
    return sorted(found, key=lambda stage: stage._stored.facts["began_ns"], reverse=True)
