"""A link to the owner of a named jail, which is another process."""

from __future__ import annotations

import _thread
import time

from jail.client.link import Command, Link
from jail.errors import NotRunningError, SetupError, host_failures
from jail.features.named.client import connecting
from jail.linux.opener import Opener
from jail.protocol import client
from jail.protocol.channel import Channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from jail.policy.options import Approval
    from jail.protocol.message import Message

    Ask = Callable[[client.Question | client.Confirmation], Approval]


def failed(error: Exception) -> client.Failed:
    import pickle

    return client.Failed(pickle.dumps(error))


def error_of(failed: client.Failed) -> Exception:
    import pickle

    error: Exception = pickle.loads(failed.error)
    return error


class RemoteLink(Link):
    """`say` shows an alert. `ask` puts the owner's question to a person."""

    def __init__(
        self,
        name: str,
        say: Callable[[str], None],
        ask: Ask | None = None,
    ) -> None:
        self.name, self.say, self.ask_person = name, say, ask
        self._channel, self._owner_pid = connecting.connect(name)
        self._opener = Opener()
        self._description: client.Description | None = None

    def _send(self, request: Message, fds: Sequence[int]) -> Channel:
        with host_failures(f"reach the jail {self.name}"):
            try:
                return self._channel.ask(request, fds)
            except OSError:
                if self.alive:
                    raise
                raise self._gone() from None

    def _gone(self) -> SetupError:
        if self._channel.fileno() < 0:
            return SetupError(f"the connection to the jail {self.name} is closed")
        return NotRunningError(f"the jail {self.name} has ended")

    def start(self, run: client.Run, stdio: Sequence[int]) -> Command:
        run.can_ask = self.ask_person is not None
        return RemoteCommand(self._send(run, stdio), self.say, self.ask_person)

    def request(self, request: Message, fds: Sequence[int] = ()) -> tuple[Message, list[int]]:
        if isinstance(request, client.Describe) and self._description:
            return self._description, []  # It never changes, and is wanted after the jail's end.
        try:
            return self._exchange(request, fds)
        except SetupError:
            if isinstance(request, client.DiscardOutput):
                return client.Done(), []  # The jail has ended; its report will say so.
            raise

    def _exchange(self, request: Message, fds: Sequence[int]) -> tuple[Message, list[int]]:
        with self._send(request, fds) as channel, host_failures(f"reach the jail {self.name}"):
            answer, given = channel.receive()
        if answer is None:
            raise self._gone()
        if isinstance(answer, client.Failed):
            raise error_of(answer)
        if isinstance(answer, client.Description):
            self._description = answer
        return answer, given

    @property
    def max_output(self) -> int | None:
        return self.ask(client.Describe(), client.Description).max_output

    @property
    def alive(self) -> bool:
        """The owner sends nothing on this channel, so only its end makes it readable."""
        return self._channel.fileno() >= 0 and not self._channel.readable(0)

    def close(self) -> None:
        if self._opener.is_this_process:  # A forked worker only lets go of its copy.
            self._channel.hang_up()
        self._channel.close()

    def stop(self) -> None:
        from jail.features.named.client import stopping

        stopping.stop(self.name, only_pid=self._owner_pid)
        self.close()


class RemoteCommand(Command):
    def __init__(
        self, channel: Channel, say: Callable[[str], None], ask: Ask | None = None
    ) -> None:
        self.channel, self._say, self._ask_person, self.refused = channel, say, ask, []
        self._began = time.monotonic()
        self._outcome: client.Report | client.Failed | None = None

    def receive(self) -> None:
        try:
            self._take(*self.channel.receive(wait=False))
        except BlockingIOError:  # Another thread has taken it.
            return

    def _take(self, message: Message | None, fds: list[int]) -> None:
        if isinstance(message, client.Started):
            self.started, self.id = True, message.id
        elif isinstance(message, client.SyscallRefused):
            self.refused.append(message.denial)
        elif isinstance(message, client.Suspended):
            self.tell(message)
        elif isinstance(message, client.Alert):
            self._say(message.text)
        elif isinstance(message, client.Question | client.Confirmation):
            # In a thread, as signals must go on being passed.
            _thread.start_new_thread(self._answer, (message, Channel.adopt(fds[0])))
        elif isinstance(message, client.Ended):
            self.ended = True
        elif isinstance(message, client.Report | client.Failed):
            self._outcome, self.ended = message, True
        elif self._outcome is None:
            self._outcome, self.ended = self._owner_died(), True

    def _answer(self, question: client.Question | client.Confirmation, channel: Channel) -> None:
        assert self._ask_person is not None
        with channel:
            approval = self._ask_person(question)
            channel.offer(client.Answer(approval))

    def _owner_died(self) -> client.Report:
        warning = "the jail ended while the command was running: its owner died"
        return client.Report(
            status="signaled",
            exit_code=137,
            aborted=True,
            duration=time.monotonic() - self._began,
            cpu_time=None,
            peak_memory=None,
            denials=[],
            warnings=[warning],
            enforced={},
            id=self.id,
            stage=None,
            notes=[f"warning: {warning}"],
        )

    def finish(self, stdout: bytes, stderr: bytes) -> client.Report:
        self.channel.offer(client.Finish(stdout, stderr))
        while self._outcome is None:
            self._take(*self.channel.receive())
        if isinstance(self._outcome, client.Failed):
            raise error_of(self._outcome)
        return self._outcome
