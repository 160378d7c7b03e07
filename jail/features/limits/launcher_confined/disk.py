"""`limits.disk`: when to have the jail's files measured, and whom to blame for too much.

No quota can be set without root, so a helper process (server/disk_meter.py) walks the files.
"""

import collections
import os
import time
from collections.abc import Callable, Mapping

from jail.errors import SetupError
from jail.features.limits.messages import DiskMeasured, DiskNotMeasured, MeasureDisk
from jail.protocol.channel import Channel
from jail.protocol.spec import Spec, Step, StepKind

LEAST_PER_FILE = 4096
SLACK = 1 << 20  # What a jail that is over its limit may still add: removing can take room too.
_LEAST_BEFORE_GIVING_UP = 256 << 20
_REST = 10  # Between looks that are not urgent, in multiples of the time that one takes.
_QUICK = 0.02  # Seconds. A look that takes no longer is made after every command.
_STORED = (StepKind.HOME, StepKind.SCRATCH, StepKind.IMAGE)
_MOUNTS = (*_STORED, StepKind.BIND, StepKind.PRIVATE)


def is_stored(step: Step, overlay: Step | None) -> bool:
    """Whether what is written in this mount lands in jail's state directory."""
    if step.kind == StepKind.BIND and overlay:
        return f"{step.source}/".startswith(f"{overlay.target}/")
    return step.kind in _STORED


class Counted:
    """The paths in the jail that the limit is about."""

    def __init__(self, spec: Spec) -> None:
        mounts = {s.target: is_stored(s, spec.overlay) for s in spec.steps if s.kind in _MOUNTS}
        if overlay := spec.overlay:  # A grant above the workspace brings the stage with it.
            for step in spec.steps:
                if step.kind == StepKind.BIND and overlay.target.startswith(f"{step.source}/"):
                    mounts.setdefault(step.target + overlay.target.removeprefix(step.source), True)
        self._mounts = mounts | {"/dev": False}
        self.top = next(path for path in mounts if mounts[path])

    def __contains__(self, path: str) -> bool:
        if path.startswith(("/memfd:", "/SYSV")):
            return False
        while path not in self._mounts and path.strip("/"):
            path = os.path.dirname(path)
        return self._mounts.get(path, False)


class WriteCounts:
    """The bytes that each tag has ever written, as the kernel counted them after each look."""

    def __init__(self) -> None:
        self._earlier: tuple[Mapping[int, int], ...] = {}, {}  # The latest first.

    def explain(self, growth: int, written: Mapping[int, int]) -> set[int]:
        """The tags whose writing accounts for the growth between two looks, if any do.

        The counts are read after a look. So the last ones can include what only this look saw.
        """
        earlier, self._earlier = self._earlier, (written, self._earlier[0])
        for before in earlier:
            lately = {tag: size - before.get(tag, 0) for tag, size in written.items()}
            if (most := max(lately.values(), default=0)) > 0 and most * 4 >= growth:
                return {tag for tag, size in lately.items() if size * 10 >= most}
        return set()


class DiskLimit:
    def __init__(self, spec: Spec, meter: Channel, init: int) -> None:
        """It waits for the first look, since a home or a resumed stage is not empty."""
        assert spec.limits.disk is not None
        self.limit, self.meter, self._init = spec.limits.disk, meter, init
        self.counted = Counted(spec)
        self.used = self._free = 0
        self._growth, self.is_on_tmpfs = 0, False
        self._took = self._next_look = self._look_began = 0.0
        self._looks: collections.deque[Callable[[], None] | None] = collections.deque()
        self._busy: set[int] = set()  # The tags of the commands that have run since the last look.
        self._activity: dict[int, tuple[int, float]] = {}
        self._written = WriteCounts()
        self._ceiling = self._first_excess = 0
        self.look()
        self.take_answer()
        self.accept_excess()

    @property
    def is_over(self) -> bool:
        return self.used > self.limit

    @property
    def is_breached(self) -> bool:
        return self.used > self._ceiling

    @property
    def is_runaway(self) -> bool:
        """Whether command after command has added to the excess."""
        allowed = max(self.limit, _LEAST_BEFORE_GIVING_UP)
        return self._first_excess > 0 and self.used > self._first_excess + allowed

    @property
    def is_settled(self) -> bool:
        """Whether all that the jail has written is measured, so that ticks can pause."""
        return not self._busy and not self._looks

    def _free_now(self) -> int:
        """On the whole filesystem, with each inode at its least cost."""
        found = os.statvfs(self.counted.top)
        return found.f_bfree * found.f_frsize + found.f_ffree * LEAST_PER_FILE

    def _is_due(self) -> bool:
        """A look is urgent if the filesystem has lost as much room as the jail had left."""
        is_urgent = self._free - self._free_now() > self._ceiling - self.used
        return is_urgent or (bool(self._busy) and time.monotonic() >= self._next_look)

    def tick(self, activity: dict[int, tuple[int, float]]) -> None:
        """`activity` has a value for each tag that stays the same while its processes sleep."""
        self._busy.update(tag for tag in activity if activity[tag] != self._activity.get(tag))
        self._activity = activity
        if not self._looks and self._is_due():
            self.look()

    def wants_last_look(self, tag: int) -> bool:
        """Whether the report on a command that has ended should wait for a look."""
        self._busy.add(tag)
        return self._took < _QUICK or self.is_over or self._is_due()

    def look(self, then: Callable[[], None] | None = None) -> None:
        if not self._looks:
            self._look_began, self._free = time.monotonic(), self._free_now()
        self._looks.append(then)
        self.meter.offer(MeasureDisk(self._init))

    def take_answer(self) -> Callable[[], None] | None:
        """Returns what was waiting for it. Raises SetupError if the limit cannot be kept."""
        answer, _ = self.meter.receive()
        if not isinstance(answer, DiskMeasured):
            reason = answer.reason if isinstance(answer, DiskNotMeasured) else "the meter died"
            raise SetupError(f"its files cannot be measured for limits.disk: {reason}")
        now = time.monotonic()
        self._took, self._look_began = now - self._look_began, now
        self._next_look = now + self._took * _REST
        self._growth, self.used = answer.used - self.used, answer.used
        self.is_on_tmpfs = answer.is_on_tmpfs
        if self.is_over:
            self._ceiling = min(self._ceiling, self.used + SLACK)
        else:
            self._ceiling, self._first_excess = self.limit, 0
        return self._looks.popleft()

    def accept_excess(self) -> None:
        """Call once those who wrote it are dead. Only what comes on top is a new breach."""
        if self.is_over:
            self._ceiling, self._first_excess = self.used + SLACK, self._first_excess or self.used

    def writers(self, written: Mapping[int, int]) -> set[int]:
        """The tags that made the last growth, given the bytes that each has ever written."""
        busy, self._busy = self._busy, set()
        if (tags := self._written.explain(self._growth, written)) or self._growth <= 0:
            return tags
        return busy or set(self._activity)  # Empty files and fallocate do not show as writing.
