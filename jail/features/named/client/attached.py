"""A client's end of a detached command, whether the owner is another process or this one."""

from collections.abc import Callable

from jail.features.named.client.remote import RemoteCommand
from jail.features.named.messages import KeptOutput, OutputSkipped
from jail.protocol.channel import Channel
from jail.protocol.message import Message


class AttachedCommand(RemoteCommand):
    """Closing it leaves the command running."""

    def __init__(self, command_id: str, channel: int, say: Callable[[str], None]) -> None:
        super().__init__(Channel.adopt(channel), say)
        self.id, self.started = command_id, True
        self.kept = KeptOutput(b"", b"", True)  # If the owner dies, none comes.

    def _take(self, message: Message | None, fds: list[int]) -> None:
        if isinstance(message, KeptOutput):
            self.kept = message
        elif not isinstance(message, OutputSkipped):
            super()._take(message, fds)
