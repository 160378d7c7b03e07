"""Reading the log back and checking its chain, a line at a time."""

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from jail.errors import JailError
from jail.features.audit.storage import lock, log

Record = dict[str, Any]
RISKS = ("low", "medium", "high")
_TIME = re.compile(rb'^\{"version":1,"seq":\d+,"time":"([\w:.-]+)"', re.MULTILINE)


class Line(NamedTuple):
    place: str
    raw: bytes
    record: Record | None  # None if it does not parse.


def parsed(raw: bytes) -> Record | None:
    try:
        record = json.loads(raw)
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict) or type(record.get("seq")) is not int:
        return None
    is_newer = isinstance(record.get("version"), int) and record["version"] > log.VERSION
    if is_newer and record.get("hash") in (None, log.digest_of(raw.rstrip(b"\n") + b"\n").decode()):
        raise JailError(f"the audit log has records of version {record['version']}; upgrade jail")
    return record


class Filter(NamedTuple):
    agent_id: str | None = None
    task_id: str | None = None
    risk: str | None = None  # This or higher.
    since: str | None = None  # Times as the log spells them, which sort as text.
    until: str | None = None

    def accepts(self, record: Record) -> bool:
        return (
            self.agent_id in (None, record.get("agent_id"))
            and self.task_id in (None, record.get("task_id"))
            and (self.risk is None or record.get("risk") in RISKS[RISKS.index(self.risk) :])
            and self.covers(str(record.get("time")))
        )

    def covers(self, time: str) -> bool:
        return (self.since or time) <= time <= (self.until or time)

    def skips(self, file: BinaryIO) -> bool:
        """Whether it is a rotated file whose first and last records put it outside these times.

        A file that shows a backward step of the clock is read. docs/audit.md has the limits.
        """
        size = os.fstat(fd := file.fileno()).st_size
        end = os.pread(fd, log.MAX_RECORD, max(0, size - log.MAX_RECORD))
        times = [time[1].decode() for time in _TIME.finditer(os.pread(fd, 128, 0) + b"\n" + end)]
        if file.name.endswith(log.CURRENT) or len(times) < 2 or times != sorted(times):
            return False
        return times[-1] < (self.since or times[-1]) or times[0] > (self.until or times[0])


class Reader(contextlib.ExitStack):
    """The log as it was when this was made. Writers carry on meanwhile."""

    def __init__(self, state_dir: str) -> None:
        super().__init__()
        folder = log.directory(state_dir)
        self.head: log.Head | None = None
        with contextlib.ExitStack() as locked:
            with contextlib.suppress(FileNotFoundError):
                head = locked.enter_context(open(f"{folder}/head", "rb"))
                try:
                    lock.acquire(head.fileno(), fcntl.LOCK_SH)
                except lock.LockTimeout as error:
                    raise JailError(f"cannot read the audit log: {error.strerror}") from None
                self.head = log.Head.read(head.fileno())
            names = [*log.rotated(folder), log.CURRENT] if os.path.isdir(folder) else []
            paths = filter(os.path.exists, (f"{folder}/{name}" for name in names))
            self._files = [(self.enter_context(open(p, "rb")), os.path.getsize(p)) for p in paths]

    def lines(self, wanted: Filter | None = None) -> Iterator[Line]:
        """With `wanted`, lines of other times are left out before parsing, which is slow."""
        for file, left in self._files:
            if wanted and wanted.skips(file):
                continue
            file.seek(0)
            name, number = os.path.basename(file.name), 0
            while left > 0 and (raw := file.readline(min(left, log.MAX_RECORD))):
                left, number = left - len(raw), number + 1
                if not (wanted and (time := _TIME.match(raw))) or wanted.covers(time[1].decode()):
                    yield Line(f"{name}:{number}", raw, parsed(raw))


class Chain:
    """Feed it every line in order, then call `finish`."""

    MOST_PROBLEMS = 100

    def __init__(self, head: log.Head | None) -> None:
        self.records = self.torn = 0
        self.problems: list[str] = []
        self._head = head
        self._expected = head.first if head else None
        self._digest: str | None = None

    def _problem(self, text: str) -> None:
        if len(self.problems) < self.MOST_PROBLEMS:
            self.problems.append(text)

    def _missing(self, first: int, last: int, where: str) -> None:
        which = f"record {first} was" if first == last else f"records {first} to {last} were"
        self._problem(f"{which} removed or destroyed, {where}")

    def feed(self, line: Line) -> None:
        if (record := line.record) is None:  # Harmless if the chain carries on across it.
            self.torn += 1
            return
        seq, digest = record["seq"], log.digest_of(line.raw.rstrip(b"\n") + b"\n").decode()
        expected = min(seq, self._expected or seq) if self.records == 0 else self._expected or seq
        self.records += 1
        if record.get("hash") != digest or not line.raw.rstrip().endswith(f'{digest}"}}'.encode()):
            self._problem(f"record {seq} was edited, at {line.place}")
            self._expected, self._digest = expected + 1, None
            return
        if seq > expected:
            self._missing(expected, seq - 1, f"before {line.place}")
        elif seq < expected:
            self._problem(f"record {seq} is repeated or out of order, at {line.place}")
            return
        elif self._digest not in (None, record.get("prev")):
            self._problem(f"record {seq - 1} was edited and hashed anew, before {line.place}")
        if self._head and seq == self._head.last and digest.encode() != self._head.digest:
            self._problem(f"record {seq} was edited and hashed anew, at {line.place}")
        self._expected, self._digest = seq + 1, digest

    def finish(self) -> None:
        if self._head is None and self.records:
            self._problem("the file `head` is missing, so the end of the log cannot be vouched for")
        elif self._head and self._expected and self._expected <= self._head.last:
            self._missing(self._expected, self._head.last, "at the end")
