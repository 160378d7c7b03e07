"""What the owner asks of the fork server for private repositories and held directories."""

from typing import Literal, NamedTuple

from jail.linux.proc import Ids
from jail.protocol.message import Message


class Mount(NamedTuple):
    """In the jail, at `target`. A `source` that is not absolute starts at the store.

    For "text", `source` is the content of a file that is written into `GIT_FILES`.
    For "link", it is the text of a link there. A "cover" is for one name of a file in the jail.
    """

    target: str
    kind: Literal["pin", "write", "read", "protect", "cover", "borrow", "link", "text", "unmount"]
    source: str = ""

    @property
    def is_lent(self) -> bool:
        """Whether it gives the jail objects. Its target is then no path of the host's."""
        return self.kind in ("borrow", "link")


class MakeMounts(Message):
    store: str
    marker: str  # A file that is there until the owner has checked all. Empty for a stage.
    mounts: list[tuple[str, str, str]]  # Each a `Mount`, in order.
    account: Ids | None
    may_execute: bool


class MountsMade(Message):
    missed: list[str]  # Targets that were not there, or had become something else.


class PauseCommands(Message):
    """Answered by `CommandsPaused`. They go on at `ResumeCommands`, or when the channel closes."""


class CommandsPaused(Message):
    pass


class AskIfOpen(Message):
    """During a pause. Answered by `OpenOrNot`."""

    inodes: list[int]


class OpenOrNot(Message):
    may_be_open: bool


class ResumeCommands(Message):
    pass


class MountsFailed(Message):
    reason: str
