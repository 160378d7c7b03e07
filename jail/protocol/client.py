"""The messages between a client and an owner. None of them can change a grant.

In one process they are passed in calls. To a named jail's owner they go over a socket, each
request with a channel for its answers. The owner passes some on to the launcher as they are.
"""

from __future__ import annotations

from jail.protocol.message import Message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any, Literal

    from jail.result import Status

    PackedDenial = tuple[Any, ...]
    FileCallName = Literal[
        "stat",
        "lstat",
        "mode",
        "identity",
        "mkdir",
        "makedirs",
        "rmdir",
        "unlink",
        "rename",
        "symlink",
        "chmod",
        "utime",
    ]


class Failed(Message):
    """Any request can be answered so."""

    error: bytes  # A pickled exception.


class Done(Message):
    """The answer that has nothing to tell, other than descriptors."""


# Commands.


class Run(Message):
    """With stdin, stdout and stderr; those left out at the front are /dev/null."""

    argv: list[bytes]
    cwd: str | None = None
    env: tuple[tuple[str, str], ...] = ()
    timeout: float | str | None = None  # None keeps the profile's, and "none" lifts it.
    umask: int = 0o022
    terminal: int | None = None  # Which standard descriptor is its controlling terminal.
    terminal_env: tuple[tuple[str, str], ...] = ()  # The profile's variables win over these.
    job_control: bool = False  # The client suspends itself with the command: see `Suspended`.
    announce: bool = False  # Whether to answer `Started`.
    user: str | None = None  # Of the image, as USER[:GROUP].
    can_ask: bool = False  # The client can put a `Question` to a person.
    # The owner of a named jail ignores these two.
    last: bool = False  # The jail closes after it.
    code: tuple[CodeType, Any] | None = None  # As `Spawn.code`.


class Started(Message):
    id: str = ""  # The owner adds it.


class Suspended(Message):
    """The command has stopped itself, and waits for SIGCONT."""


class Signal(Message):
    """SIGKILL ends the command's whole tree. Any other goes to its process group."""

    number: int


class SyscallRefused(Message):
    """From the gate by way of the launcher and the owner, which adds the `denial`."""

    name: str
    tag: int  # Of the command.
    denial: PackedDenial = ()


class Alert(Message):
    text: str


class Question(Message):
    host: str
    port: int


class Confirmation(Message):
    """A question about one request or signature, in words. It gets an `Answer` too."""

    question: str


class Answer(Message):
    approval: Any  # An `options.Approval`.


class Ended(Message):
    """The client then sends `Finish`, and gets the `Report`."""


class Finish(Message):
    """The ends of the command's output, for the audit log and for hints."""

    stdout: bytes
    stderr: bytes


class Report(Message):
    """A Result without its output."""

    status: Status
    exit_code: int
    aborted: bool
    duration: float
    cpu_time: float | None
    peak_memory: int | None
    denials: list[PackedDenial]
    warnings: list[str]
    enforced: dict[str, str]
    id: str
    stage: str | None
    notes: list[str]  # What to tell a person who has seen the output and the alerts.
    hints: tuple[tuple[Any, ...], ...] = ()


class NewTerminal(Message):
    """The answer brings the two ends of a pty of the jail's."""


class DiscardOutput(Message):
    """With the pipes or pty that a finished command's descendants still write to."""


# Files.


class OpenFile(Message):
    """The answer brings the descriptor."""

    path: str
    purpose: Literal["read", "write", "list"]
    size: int = 0  # Of what will be written.
    umask: int = 0o022
    user: str | None = None
    ids: Any = None  # The owner puts that user's here for the launcher: see `Spawn.ids`.


class FileCall(Message):
    """The answer is a `Value`. `other` is a rename's new path, a link's text, a mode or a time."""

    call: FileCallName
    path: str
    other: str = ""
    umask: int = 0o022
    user: str | None = None
    ids: Any = None


class Value(Message):
    value: Any


# Facts about the jail.


class GetUsage(Message):
    """The answer is a `Value`, with the fields of a `Usage`."""


class Describe(Message):
    pass


class Description(Message):
    id: str
    name: str | None
    workspace: str
    enforced: dict[str, str]
    stage: str | None
    max_output: int | None
    published: dict[int, int]
    profile: str
    agent_id: str | None
    task_id: str | None
    clipboard: bool = False


class GetProfile(Message):
    pass


class ProfileInForce(Message):
    profile: bytes  # Pickled.


class Why(Message):
    action: str
    target: str


class Because(Message):
    allowed: bool
    target: str
    rule: str
    hint: str
    reason: str | None
    fix: tuple[str, ...] = ()


# Records that the caller adds to the audit log.


class Record(Message):
    action: str
    outcome: str
    target: str
    rule: str | None


class BeginCell(Message):
    code: str


class CellBegun(Message):
    id: str
    marks: list[int]  # From `Part.mark`.


class EndCell(Message):
    """The answer is a `Report`."""

    id: str
    marks: list[int]
    status: Status
    exit_code: int
    duration: float
    stdout: bytes
    stderr: bytes
