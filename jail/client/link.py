"""What a client can do with a jail. The owner serves it directly, or over a socket."""

from __future__ import annotations

from jail.protocol.client import Signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Self, TypeVar

    from jail.protocol.channel import Channel
    from jail.protocol.client import PackedDenial, Report, Run
    from jail.protocol.message import Message

    Expected = TypeVar("Expected", bound=Message)


class Command:
    """One command that has been asked for. `driver.drive` waits on it."""

    channel: Channel
    id = ""  # Known once it has started.
    started = False  # Known only if the request said `announce`.
    ended = False
    refused: list[PackedDenial]  # System calls, so far.
    on_event: Callable[[Message], None] | None = None

    def receive(self) -> None:
        """Take the next message about it, if there is one. Never waits."""
        raise NotImplementedError

    def tell(self, event: Message) -> None:
        if self.on_event:
            self.on_event(event)

    def check_deadline(self) -> float | None:
        """Returns the seconds after which to call this again, or None for never."""
        return None

    def send_signal(self, number: int) -> None:
        self.channel.offer(Signal(int(number)))

    def finish(self, stdout: bytes, stderr: bytes) -> Report:
        """Call once, after it has ended, with its output for the audit log."""
        raise NotImplementedError

    def close(self) -> None:
        """This kills it if it is still running."""
        self.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Link:
    @property
    def max_output(self) -> int | None:
        raise NotImplementedError

    def start(self, run: Run, stdio: Sequence[int]) -> Command:
        """The descriptors stay the caller's to close."""
        raise NotImplementedError

    def request(self, request: Message, fds: Sequence[int] = ()) -> tuple[Message, list[int]]:
        """The answer and its descriptors. A failure is raised."""
        raise NotImplementedError

    def ask(self, request: Message, expected: type[Expected]) -> Expected:
        answer, _ = self.request(request)
        assert isinstance(answer, expected)
        return answer

    @property
    def alive(self) -> bool:
        raise NotImplementedError

    def close(self) -> None:
        """End this client's commands, and the jail if this client owns it."""
        raise NotImplementedError

    def stop(self) -> None:
        """End the jail."""
        self.close()
