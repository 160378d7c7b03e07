"""The stage of an open jail."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

from jail.errors import JailError, ProfileError, StageError
from jail.features.audit.storage.recorder import Recorder
from jail.features.stage.storage.census import Census
from jail.features.stage.storage.changes import Change, Comparison
from jail.features.stage.storage.store import Stored
from jail.plan.plan import Plan

_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE


def events(changes: Sequence[Change]) -> Iterator[tuple[str, str, str]]:
    """Changes as the audit log takes them."""
    return (("high" if c.executed else "medium", c.action, c.path) for c in changes)


def _wait_for_file_clock(began_ns: int) -> None:
    """Files get their times from a clock that lags by up to a tick.

    Until it has caught up, an edit by the host would seem to be older than the stage.
    """
    while 0 <= began_ns - time.clock_gettime_ns(_FILE_CLOCK) < 10**8:
        time.sleep(0.0005)


class OpenStage:
    """It holds the stage's lock until `finish`."""

    def __init__(
        self, plan: Plan, jail_id: str, recorder: Recorder | None, resume: str | None = None
    ) -> None:
        self._recorder, self._pid = recorder, os.getpid()
        self.warnings: list[str] = []
        with contextlib.ExitStack() as undo:
            if resume is None:
                self._create(plan, jail_id, undo)
            else:
                self._resume(plan, jail_id, resume, undo)
            undo.pop_all()
        self._census.continue_in_background(self.stored)
        self.id: str | None = self.stored.id

    def _begin(self, plan: Plan, jail_id: str, undo: contextlib.ExitStack) -> dict[str, Any]:
        """The facts of a stage that begins now."""
        began = time.time_ns()
        self._census = Census(plan.workspace, began)
        undo.callback(self._census.close)
        return {
            "began_ns": began,
            "directories": self._census.take_at_launch(),
            "workspace": plan.workspace,
            "executed": plan.executed,
            "who": self._recorder and self._recorder.who,
            "jail": jail_id,
        }

    def _create(self, plan: Plan, jail_id: str, undo: contextlib.ExitStack) -> None:
        facts = self._begin(plan, jail_id, undo)
        owner = plan.spec.account and plan.spec.account[:2]
        os.makedirs(plan.host.state_dir, 0o700, exist_ok=True)
        self.stored, self._lock = Stored.create(plan.host.state_dir, jail_id, facts, owner)

    def _resume(self, plan: Plan, jail_id: str, wanted: str, undo: contextlib.ExitStack) -> None:
        from jail.features.stage.storage import resuming, transaction

        if self._recorder is None:  # `finish` would remove the stage.
            raise ProfileError("resume: verify makes stages of its own; pass stage=True")
        self.stored = stage = resuming.find(plan, wanted)
        self._lock = stage.lock()
        undo.callback(self._unlock)
        stage.reload()
        if stage.facts["began_ns"] < time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME):
            self.warnings.append(
                f"the machine has restarted since stage {stage.id} was written; if it crashed, "
                "files in the stage may be incomplete, so check `jail diff`"
            )
        try:
            transaction.settle(stage)
            facts = self._begin(plan, jail_id, undo)
            _wait_for_file_clock(facts["began_ns"])
            resuming.begin_again(stage, plan, facts)
        except OSError as error:
            raise stage.failure("resume", error) from error
        self.warnings += (
            f"kept {path}: the host changed that file while an apply was unfinished"
            for path in stage.set_aside
        )

    def relabel(self, recorder: Recorder) -> None:
        self._recorder, self.stored.facts["who"] = recorder, recorder.who
        self.stored.save()

    def restart_clock(self) -> None:
        """For a jail that was built ahead: what the host did until now is no conflict."""
        self.stored.facts["began_ns"] = time.time_ns()
        self.stored.save()
        self._census.reopen_indexes(self.stored.facts["began_ns"])
        _wait_for_file_clock(self.stored.facts["began_ns"])

    def finish(self) -> None:
        """Call when the jail has gone. Without a recorder, or any change, nothing is kept."""
        try:
            with contextlib.suppress(JailError, OSError):  # It is kept, for `jail diff` to explain.
                if self._pid != os.getpid():
                    return
                self._census.finish(self.stored)
                changes = self._changes(self._recorder) if self._recorder else []
                if self._recorder and changes:
                    self._recorder.write_many("stage", events(changes), stage=self.id)
                else:
                    self.stored.remove()
                    self.id = None
        finally:
            self._census.close()
            self._unlock()

    def _unlock(self) -> None:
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
