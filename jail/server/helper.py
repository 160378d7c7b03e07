"""A jail as the fork server keeps it, and the point at which a feature joins the fork server."""

import contextlib
from collections.abc import Sequence

from jail.facts import Facts
from jail.linux.loop import Loop
from jail.protocol.channel import Channel
from jail.protocol.launcher import JailEnded, Launch
from jail.protocol.message import Message
from jail.protocol.spec import Spec, Supplied
from jail.server.gate import Gate


class ServedJail:
    launcher: int  # Pids.
    bubblewrap: int
    link: Channel  # To the launcher.
    owner: int  # A pidfd of the process that opened the jail.

    def __init__(self, request: Launch, control: Channel) -> None:
        self.id, self.facts = request.id, Facts()
        self.spec, self.supplied = Spec.unpacked(request.spec), Supplied(*request.supplied)
        # Held until everything is cleared up, so that its closing tells the owner so.
        self.control = control
        self.helpers: list[Helper] = []
        self.gate: Gate | None = None


class Helper:
    """A feature's share in the fork server, for all of its jails. No method may wait for one."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop

    def prepare(self, jail: ServedJail, until_forked: contextlib.ExitStack) -> Sequence[int]:
        """Add to `jail.facts` what the launcher needs. Returns the descriptors that it keeps."""
        return ()

    def add_traps(self, jail: ServedJail, gate: Gate) -> None:
        """The launcher has loaded the filter."""

    def take_request(
        self, jail: ServedJail | None, request: Message, init: int, fds: list[int]
    ) -> None:
        """From the owner, with a channel and a pidfd of `init`. Both are the helper's to close."""

    def take_news(self, jail: ServedJail, news: Message) -> None:
        """From the launcher. Every helper of the jail hears it."""

    def due(self) -> float | None:
        """When to call `look`."""

    def look(self) -> None: ...

    def note_launcher_ended(self, jail: ServedJail, code: int) -> JailEnded | None:
        """Returns the cause, if the helper knows a better one than the exit code."""

    def clear_up(self, jail: ServedJail) -> None:
        """Every process of the jail is gone."""

    def close(self) -> None:
        """The fork server is about to exit."""
