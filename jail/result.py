"""What became of a command."""

import stat
from dataclasses import asdict, dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from jail.reasons import Reason
from jail.text import printable

Output = TypeVar("Output", str, bytes)
Status = Literal["exited", "signaled", "timeout", "memory", "denied", "not_found"]


@dataclass(frozen=True)
class Denial:
    """One thing that the jail refused: what, under which rule, and what would grant it."""

    kind: Literal["exec", "network", "syscall", "limit", "file"]
    target: str
    rule: str
    hint: str
    reason: Reason = field(default=Reason.NOT_GRANTED, compare=False)
    fix: tuple[str, ...] = field(default=(), compare=False)  # As `Hint.fix`.

    def __str__(self) -> str:
        return f"{self.target}: {self.rule}; {self.hint}"

    def _packed(self) -> tuple[Any, ...]:
        return self.kind, self.target, self.rule, self.hint, self.reason.value, self.fix

    @classmethod
    def _unpacked(cls, packed: tuple[Any, ...]) -> "Denial":
        kind, target, rule, hint, reason, fix = packed
        return cls(kind, target, rule, hint, Reason(reason), fix)


HintKind = Literal[
    "read",
    "write",
    "hidden",
    "exec",
    "host",
    "direct",
    "port",
    "ssh",
    "privilege",
    "sandbox",
    "abi",
]


@dataclass(frozen=True)
class Hint:
    """A likely cause of a failure. It is inferred from what the command said, so it can be wrong.

    `fix` holds the options of ``jail run`` that carry out `advice`. It is empty if no option
    does, and if the advice comes with a warning.
    """

    kind: HintKind
    target: str
    cause: str
    advice: str
    fix: tuple[str, ...] = ()

    def __str__(self) -> str:
        return printable(f"likely cause (inferred): {self.target}: {self.cause}; {self.advice}")

    def _packed(self) -> tuple[Any, ...]:
        return self.kind, self.target, self.cause, self.advice, self.fix


class Verdict(NamedTuple):
    """Which rule decides an action. `reason` is None if it is allowed."""

    allowed: bool
    target: str
    rule: str
    hint: str = ""
    reason: Reason | None = None
    fix: tuple[str, ...] = ()  # As `Hint.fix`.


@dataclass(frozen=True, kw_only=True)
class Result(Generic[Output]):
    """The outcome of one command. docs/python.md describes each field."""

    status: Status
    exit_code: int
    stdout: Output
    stderr: Output
    truncated: bool
    duration: float
    cpu_time: float | None
    peak_memory: int | None
    denials: list[Denial]
    warnings: list[str]
    enforced: dict[str, str]
    id: str
    stage: str | None
    aborted: bool = False
    hints: list[Hint] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """The object that ``jail run --json`` prints: plain data, undecodable bytes replaced."""
        return {
            key: value.decode(errors="replace") if isinstance(value, bytes) else value
            for key, value in asdict(self).items()
        }


FileKind = Literal["file", "directory", "link", "other"]
_KINDS: dict[int, FileKind] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "link",
}


@dataclass(frozen=True)
class FileInfo:
    """What `Jail.stat` found. `modified` is in seconds since the epoch; `link`, a link's text."""

    kind: FileKind
    size: int
    mode: int
    modified: float
    link: str | None = None
    uid: int = 0  # As the jail sees them.
    gid: int = 0

    @classmethod
    def _of(
        cls, st_mode: int, size: int, modified: float, link: str | None, *ids: int
    ) -> "FileInfo":
        kind = _KINDS.get(stat.S_IFMT(st_mode), "other")
        return cls(kind, size, stat.S_IMODE(st_mode), modified, link, *ids)


@dataclass(frozen=True)
class Transfer:
    """What `upload` or `download` copied. `skipped` pairs each path left out with the reason."""

    files: int
    size: int
    skipped: list[tuple[str, str]]


@dataclass(frozen=True)
class CommandInfo:
    """One of `Jail.commands`. `started` is in seconds since the epoch."""

    id: str
    command: list[str]
    started: float
    detached: bool
    status: Status | None  # None while it runs, and so is the next.
    exit_code: int | None

    @property
    def running(self) -> bool:
        return self.status is None


@dataclass(frozen=True)
class Usage:
    """A jail's use: its CPU seconds so far, and its bytes of memory and its processes now."""

    cpu_time: float
    memory: int
    processes: int
