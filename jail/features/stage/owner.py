"""The stage of an open jail."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from jail.errors import JailError, ProfileError, StageError
from jail.features.covers.owner.part import Covers
from jail.features.git.plan.planning import PlannedGit
from jail.features.stage.storage.bases import Bases
from jail.features.stage.storage.census import Census
from jail.features.stage.storage.changes import Change
from jail.features.stage.storage.contents import Contents
from jail.features.stage.storage.store import Stored
from jail.linux import inodes
from jail.linux.opener import Opener
from jail.owner.launcher import Launcher
from jail.owner.part import Finished, Log, Opening, Part
from jail.owner.ticker import Ticker
from jail.plan.plan import Plan
from jail.policy.options import Request
from jail.protocol.client import Description
from jail.protocol.spec import Supplied

_BETWEEN_LOOKS = 0.5  # Seconds, while a command runs.
_MOST_OF_A_COMMAND = 200


def events(changes: Sequence[Change]) -> Iterator[tuple[str, str, str]]:
    """Changes as the audit log takes them."""
    return (("high" if c.executed else "medium", c.action, c.path) for c in changes)


def _wait_for_file_clock(began_ns: int) -> None:
    """Files get their times from a clock that lags by up to a tick.

    Until it has caught up, an edit by the host would seem to be older than the stage.
    """
    while 0 <= began_ns - inodes.file_time() < 10**8:
        time.sleep(0.0005)


class OpenStage(Part):
    """It holds the stage's lock until `close`."""

    def __init__(self, opening: Opening) -> None:
        plan, jail_id, resume = opening.plan, opening.jail_id, opening.asked.hooks.resume
        self._log = None if opening.asked.hooks.verifying else opening.log
        self._warn = opening.warn
        with contextlib.ExitStack() as undo:
            if resume is None:
                self._create(plan, jail_id, undo, is_spare=opening.asked.hooks.is_pooled)
            else:
                self._resume(plan, jail_id, resume, undo)
            undo.pop_all()
        self._census.continue_in_background(self.stored)
        self.id: str | None = self.stored.id
        self._bases, self._fresh_ns = Bases(self.stored), self.stored.facts["began_ns"]
        self._bases.masked = {path for path, _, _ in plan.spec.mask}
        self._turn, self._opener = threading.Lock(), Opener()
        self._ticker = Ticker("jail-stage", self._note_bases, _BETWEEN_LOOKS, _BETWEEN_LOOKS)
        self._covers = next(part for part in opening.parts if isinstance(part, Covers))

    def _begin(self, plan: Plan, jail_id: str, undo: contextlib.ExitStack) -> dict[str, Any]:
        """The facts of a stage that begins now."""
        began = time.time_ns()
        self._census = Census(plan.workspace, began)
        undo.callback(self._census.close)
        return {
            "began_ns": began,
            "directories": self._census.take_at_launch(),
            "workspace": plan.workspace,
            "executed": plan.facts[PlannedGit].executed,
            "who": self._log and self._log.who,
            "jail": jail_id,
            "is_open": True,
        }

    def _create(
        self, plan: Plan, jail_id: str, undo: contextlib.ExitStack, *, is_spare: bool
    ) -> None:
        facts = self._begin(plan, jail_id, undo) | ({"is_spare": True} if is_spare else {})
        owner = plan.spec.account and plan.spec.account[:2]
        os.makedirs(plan.host.state_dir, 0o700, exist_ok=True)
        self.stored, self._lock = Stored.create(plan.host.state_dir, jail_id, facts, owner)

    def _resume(self, plan: Plan, jail_id: str, wanted: str, undo: contextlib.ExitStack) -> None:
        from jail.features.stage.storage import resuming, transaction

        if self._log is None:  # `close` would remove the stage.
            raise ProfileError("resume: verify makes stages of its own; pass stage=True")
        self.stored = stage = resuming.find(plan, wanted)
        self._lock = stage.lock()
        undo.enter_context(self._lock)
        stage.reload()
        if stage.facts["began_ns"] < time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME):
            self._warn(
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
        for path in stage.set_aside:
            self._warn(f"kept {path}: the host changed that file while an apply was unfinished")

    def supply(self, supplied: Supplied) -> Supplied:
        return supplied._replace(upper_directory=self.stored.directory)

    def describe(self, description: Description) -> None:
        description.stage = self.id

    def start(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def hand_over(self, asked: Request) -> None:
        """What the host did until now is no conflict."""
        began = time.time_ns()
        self.stored.facts.pop("is_spare", None)
        self.stored.facts |= {"began_ns": began, "who": self._log and self._log.who}
        self.stored.save()
        _wait_for_file_clock(began)

    def before_use(self, last: bool) -> None:
        # `Covers` has just refreshed the view. A process keeps the names that it uses, though.
        is_empty, now = self._launcher.is_empty, inodes.file_time() - 1
        self._note_bases()
        if is_empty:
            self._fresh_ns = max(now, self.stored.facts["began_ns"])
        self._ticker.note_use()

    def _note_bases(self) -> None:
        """Where this fails, an edit by both sides is a conflict."""
        if self._opener.is_this_process:
            with self._turn, contextlib.suppress(OSError):
                self._bases.note(self._fresh_ns)

    def mark(self) -> int:
        self._ticker.note_use(1)
        return 0

    def review(self, finished: Finished, mark: int) -> None:
        self._ticker.note_use(-1)
        if not self.stored.facts.get("command"):
            self.stored.facts["command"] = finished.line[:_MOST_OF_A_COMMAND]
            with contextlib.suppress(OSError):
                self.stored.save()
        if finished.close_jail:  # Only then is it known whether the stage is kept.
            finished.close_jail()
        elif self.id:
            self._note_bases()
        finished.stage = self.id

    def close(self) -> None:
        """Without a log, or any change, nothing is kept."""
        self._ticker.close()
        self._covers.drop_overlay()
        self._note_bases()
        del self.stored.facts["is_open"]
        # After an error it is kept, for `jail diff` to explain.
        with self._lock, contextlib.closing(self._census), contextlib.suppress(JailError, OSError):
            self._census.finish(self.stored)
            if self._log and (changes := self._changes(self._log)):
                self._log.write_many("stage", events(changes), stage=self.id)
            else:
                self.stored.remove()
                self.id = None

    def _changes(self, log: Log) -> list[Change]:
        try:
            return Contents.of_stage(self.stored, locked=True).changes
        except StageError as error:
            workspace = self.stored.facts["workspace"]
            log.write("stage", "high", "unreadable", workspace, stage=self.id, rule=str(error))
            raise
