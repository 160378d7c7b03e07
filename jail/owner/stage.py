"""The stage of an open jail."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator, Sequence

from jail.audit.recorder import Recorder
from jail.errors import JailError, StageError
from jail.plan.plan import Plan
from jail.stage.census import Census
from jail.stage.changes import Change, Comparison
from jail.stage.store import Stored

_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE


def events(changes: Sequence[Change]) -> Iterator[tuple[str, str, str]]:
    """Changes as the audit log takes them."""
    return (("high" if c.executed else "medium", c.action, c.path) for c in changes)


class OpenStage:
    """It holds the stage's lock until `finish`."""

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
                    self._recorder.write_many("stage", events(changes), stage=self.id)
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
