"""The points at which a feature joins the owner of a jail."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from jail.linux.proc import Ids
from jail.owner.launcher import Launcher
from jail.owner.outcome import Ending
from jail.plan.plan import Plan
from jail.plan.rules import Rules
from jail.policy.options import Request
from jail.protocol.client import Description
from jail.protocol.message import Message
from jail.protocol.spec import Supplied

if TYPE_CHECKING:
    from jail.result import Denial


class Log(Protocol):
    """Where the owner records what a jail does. If a record cannot be written, it raises."""

    @property
    def who(self) -> Mapping[str, Any]: ...

    def relabel(self, asked: Request) -> None: ...

    def write(self, action: str, risk: str, outcome: str, target: str, **more: Any) -> None: ...

    def write_many(self, action: str, events: Iterable[tuple[str, str, str]], **more: Any) -> None:
        """Each event is a risk, an outcome and a target."""

    def command(self, command_id: str, argv: Sequence[bytes], cwd: str, env: Variables) -> str:
        """Returns the command as it was recorded."""

    def cell(self, cell_id: str, code: str) -> None: ...

    def refused(self, denial: Denial, command_id: str | None = None, alert: bool = False) -> None:
        """The refusal has happened, so this one never raises."""

    def result(self, finished: Finished) -> None:
        """The command has run, so a failure only adds to its warnings."""


Variables = Sequence[tuple[str, str]]


class Opening(NamedTuple):
    """What a part is opened with, before the jail is built."""

    asked: Request
    plan: Plan
    jail_id: str
    log: Log
    warn: Callable[[str], None]  # The user hears it with the next result, or before the command.
    parts: list[Part]  # Those that were opened earlier.
    began: float  # When the caller asked for the jail, by `time.monotonic`.


class Login(NamedTuple):
    """Whom a command or a file method acts as."""

    ids: Ids | None  # None: as the launcher is.
    variables: Mapping[str, str]


class Finished:
    """A command or cell that has ended. Each part adds what it has seen of it."""

    def __init__(self, command_id: str, line: str, ending: Ending, duration: float) -> None:
        self.id, self.line, self.ending, self.duration = command_id, line, ending, duration
        self.argv: Sequence[bytes] = ()  # A cell has none.
        self.env: Variables = ()
        self.output = b"", b""
        # Set if the jail is used for nothing more. Afterwards nothing in it can still be writing.
        self.close_jail: Callable[[], None] | None = None
        self.warnings: list[str] = []
        self.refused: list[Denial] = []  # Beyond those of `ending`, and on record already.
        self.unresolved: list[str] = []  # The names that it looked up in vain.
        self.changed: list[str] = []  # Changed files that the host would execute.
        self.stage: str | None = None


class Part:
    """A feature's share in one open jail. The methods are in the order of the jail's life."""

    descriptors: Sequence[int] = ()  # For its step in the launcher.
    can_wait = False  # Whether, in a jail that is never used, it leaves and holds up nothing.
    failure: str | None = None  # Why it has ended the jail, if it has.

    def __init__(self, opening: Opening) -> None:
        """If it raises, the jail is not built."""

    def supply(self, supplied: Supplied) -> Supplied:
        """Add what the launcher needs of it. The table's `LATER_PARTS` are not asked."""
        return supplied

    def describe(self, description: Description) -> None:
        """Fill in its fields."""

    def start(self, launcher: Launcher) -> None:
        """The jail is built, and has run nothing."""

    def hand_over(self, asked: Request) -> None:
        """A pool gives the unused jail to a caller, with these labels and callbacks."""

    def before_use(self, last: bool) -> None:
        """A command, cell, file method or snapshot is about to begin."""

    def login(self, user: str | None) -> Login | None:
        """None unless the feature gives the jail its users. `user` is None for the default one."""

    def hides(self, path: str) -> bool:
        """Whether it hides that path of the jail's, which the plan may not have known of."""
        return False

    def later_rules(self) -> Rules:
        """For the files that it hides now, and that the plan did not know of."""
        return {}

    def answer(self, request: Message) -> tuple[Message, list[int]] | None:
        """None unless the client's request is one of the feature's own."""

    def mark(self) -> int:
        """A command or cell begins. `review` gets this number back."""
        return 0

    def take_warnings(self) -> list[str]:
        """What the user has not been told yet."""
        return []

    def review(self, finished: Finished, mark: int) -> None:
        """Called before its result is recorded."""

    def close(self) -> None:
        """Every command is gone. It is never called in a worker that the opener has forked."""


def as_in_force(plan: Plan, parts: Iterable[Part]) -> Plan:
    """For verdicts and hints on an open jail."""
    later = {path: rule for part in parts for path, rule in part.later_rules().items()}
    return plan._replace(rules={**plan.rules, **later}) if later else plan
