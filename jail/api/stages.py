"""`Stage` and `stages`: reviewing, applying and discarding what a staged jail did."""

import contextlib
import datetime
import fcntl
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from jail import places
from jail.audit.recorder import Recorder
from jail.errors import JailError, StageError
from jail.plan.plan import Plan
from jail.policy.options import StrPath
from jail.stage import store
from jail.stage.census import Census
from jail.stage.changes import Change, Comparison
from jail.stage.store import Stored

_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE


@dataclass(frozen=True)
class Applied:
    """What `Stage.apply` did. `left` pairs each change that it left out with the reason."""

    applied: list[Change]
    left: list[tuple[Change, str]]


def _events(changes: Sequence[Change]) -> Iterator[tuple[str, str, str]]:
    return (("high" if c.executed else "medium", c.action, c.path) for c in changes)


class Staging:
    """The stage of an open jail, which holds its lock."""

    def __init__(self, plan: Plan, stage_id: str, recorder: Recorder | None) -> None:
        began = time.time_ns()
        self._census = Census(plan.workspace, began)
        facts = {
            "began_ns": began,
            "directories": self._census.take_at_launch(),
            "workspace": plan.workspace,
            "executed": plan.executed,
            "who": recorder and recorder.who,
        }
        owner = plan.spec.account and plan.spec.account[:2]
        os.makedirs(plan.host.state_dir, 0o700, exist_ok=True)
        try:
            self.stored, self._lock = Stored.create(plan.host.state_dir, stage_id, facts, owner)
        except BaseException:
            self._census.close()
            raise
        self._census.continue_in_background(self.stored)
        self._recorder, self._pid = recorder, os.getpid()
        self.id: str | None = stage_id

    def restart_clock(self) -> None:
        """For a jail that was built ahead: what the host did until now is no conflict."""
        self.stored.facts["began_ns"] = time.time_ns()
        self.stored.save()
        self._census.reopen_indexes(self.stored.facts["began_ns"])
        # Files get their times from a clock that lags by up to a tick. Until it has caught up,
        # an edit by the host would seem to be older than the stage.
        while 0 <= self.stored.facts["began_ns"] - time.clock_gettime_ns(_FILE_CLOCK) < 10**8:
            time.sleep(0.0005)

    def finish(self) -> None:
        """Call when the jail has gone. Without a recorder, or any change, nothing is kept."""
        try:
            with contextlib.suppress(JailError, OSError):  # It is kept, for `jail diff` to explain.
                if self._pid != os.getpid():
                    return
                self._census.finish(self.stored)
                changes = self._changes(self._recorder) if self._recorder else []
                if self._recorder and changes:
                    self._recorder.write_many("stage", _events(changes), stage=self.id)
                else:
                    self.stored.remove()
                    self.id = None
        finally:
            self._census.close()
            if self._pid == os.getpid():  # Forked workers may hold copies of the descriptor.
                fcntl.flock(self._lock, fcntl.LOCK_UN)
            os.close(self._lock)

    def _changes(self, recorder: Recorder) -> list[Change]:
        try:
            return Comparison(self.stored, locked=True).changes()
        except StageError as error:
            workspace = self.stored.facts["workspace"]
            recorder.write("stage", "high", "unreadable", workspace, stage=self.id, rule=str(error))
            raise


class Stage:
    """The changes of one staged jail. Make one from `Result.stage`, or with `jail.stages`."""

    def __init__(self, id: str) -> None:
        self._stored = Stored(places.state_dir(), id)
        facts = self._stored.facts
        self.id = id
        self.workspace: str = facts["workspace"]
        self.created = datetime.datetime.fromtimestamp(facts["began_ns"] / 1e9, datetime.UTC)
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

    def _diff_lines(self, *, contents: bool) -> Iterator[str]:
        from jail.stage import patch

        with self._reading() as trees:
            changes = trees.changes()
            yield from (patch.summary(change, trees) for change in changes)
            shown: dict[int, str] = {}
            for change in changes if contents else ():
                if lines := list(patch.unified(change, trees, shown)):
                    yield from ("", *lines)

    def diff(self, *, contents: bool = True) -> str:
        """A list of the changes, then a unified diff of the text files. Safe for a terminal."""
        return "".join(line + "\n" for line in self._diff_lines(contents=contents))

    def apply(
        self,
        paths: Sequence[StrPath] = (),
        *,
        confirm: Callable[[list[Change]], bool] | None = None,
    ) -> Applied:
        """Bring in all changes, or those at and below `paths`. A stage with none left is removed.

        `confirm` is shown what would be applied, and can call it off.
        """
        from jail.stage import applying, reasons
        from jail.stage.choice import Choice

        if isinstance(paths, str):
            raise TypeError("paths is a list")
        names = [
            os.path.relpath(os.path.join(self.workspace, path), self.workspace) for path in paths
        ]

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
            self._recorder().write_many("apply", _events(tried), stage=self.id)
            applying.perform(self._stored, trees, choice)
            applied = set(choice.wanted)
            failed = (("medium", "failed", c.path) for c in tried if c not in applied)
            self._recorder().write_many("apply", failed, stage=self.id)
            if choice.is_everything:
                self._stored.remove()
        return Applied(choice.wanted, choice.left)

    def discard(self) -> None:
        """Throw the stage away. An `apply` that was killed half way is taken back first."""
        with self._changing("discard"):
            self._stored.remove()  # First, since a full disk is one reason to discard.
        self._recorder().write("discard", "low", "discarded", self.workspace, stage=self.id)

    @contextlib.contextmanager
    def _changing(self, doing: str) -> Iterator[None]:
        from jail.stage import transaction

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
    """The stages of one workspace, or of all, newest first."""
    found = []
    for stage_id in store.ids(places.state_dir()):
        with contextlib.suppress(StageError):  # Still being made, or just removed.
            found.append(Stage(stage_id))
    wanted = None if workspace is None else os.path.realpath(workspace)
    found = [stage for stage in found if wanted in (None, stage.workspace)]
    return sorted(found, key=lambda stage: stage.created, reverse=True)
