"""What a client and an owner send each other about detached commands, and about `exist_ok`."""

from __future__ import annotations

from jail.protocol.message import Message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.result import Status


class Detach(Message):
    """Start a detached command. `run` is an encoded `Run`. The answer is its `Listed`."""

    run: bytes


class ListCommands(Message):
    """The answer is a `Value`: an encoded `Listed` for each, oldest first."""


class Listed(Message):
    id: str
    argv: list[bytes]
    started: float  # In seconds since the epoch.
    detached: bool = False
    has_executed: bool = True  # False if its program is missing or was refused.
    may_write: bool = True  # It runs, or a process that it left behind holds its output.
    status: Status | None = None
    exit_code: int | None = None
    notes: tuple[str, ...] = ()  # As `Report.notes`.


class Attach(Message):
    """The answer brings a channel, and sockets with a detached command's stdout and stderr.

    The channel takes `Signal` and `Leave`. It brings `Alert`, `SyscallRefused` and `OutputSkipped`,
    and at the command's end `KeptOutput` and `Report`.
    """

    id: str
    follow: bool = True  # If not, all ends after the output so far, and no `Report` comes.
    merged: bool = False  # One socket has both streams, in the order in which they came.


class Leave(Message):
    """The owner closes the channel and the sockets. The command runs on."""


class OutputSkipped(Message):
    """Some output was dropped before this client had read it. It is sent once."""


class KeptOutput(Message):
    stdout: bytes
    stderr: bytes
    truncated: bool


class CompareGrants(Message):
    """With a `grants.Summary`. The answer is a `Value`: the names of those that differ."""

    summary: tuple[dict[str, str], frozenset[tuple[str, str]]]
