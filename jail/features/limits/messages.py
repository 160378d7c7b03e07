"""What a launcher, its disk meter and the fork server send each other about limits."""

from jail.protocol.message import Message

# Between a launcher and its disk meter.


class MeasureDisk(Message):
    init: int


class DiskMeasured(Message):
    used: int
    is_on_tmpfs: bool


class DiskNotMeasured(Message):
    reason: str


# Between a launcher and the fork server.


class DiskRefused(Message):
    """A command asked fallocate for more than the whole limit."""

    tag: int


class OomKillsSeen(Message):
    """So that the fork server does not blame these if the launcher is killed later."""

    count: int


class WatchActivity(Message):
    """To the fork server: look every `interval` seconds whether the jail's processes have run."""

    serial: int
    init: int
    # The launcher's children. Under a unit's ProtectProc=, the server could not list them.
    commands: list[int]
    interval: float


class WatchingActivity(Message):
    """The answer: from now on, a `JailRan` follows whenever one of these has run.

    It brings a descriptor that turns readable if the fork server fails to look in time. It comes
    again, with no pids and no descriptor, once one of them has ended.
    """

    serial: int  # The request's.
    pids: list[int]  # As the jail numbers them.


class JailRan(Message):
    pass


class StopWatching(Message):
    pass
