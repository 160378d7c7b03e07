"""A jail's name server. It answers from what it is told, and asks no other."""

import _socket  # `socket` is slow to import.
import contextlib
import itertools
from collections.abc import Callable

from jail.errors import SetupError
from jail.features.loopback import addresses
from jail.owner.launcher import Launcher
from jail.owner.part import Finished, Opening, Part
from jail.owner.waiter import Waiter

_LARGEST_QUERY, _MOST_NOTED = 4096, 64


class NameServer(Part):
    can_wait = True

    def __init__(self, opening: Opening) -> None:
        self._log, self._count = opening.log, itertools.count(1)
        self._unresolved: dict[str, int] = {}  # With when each was last asked for.
        self._waiter: Waiter | None = None
        # The address of a name that is not the jail's own. A jail with a network replaces this.
        self.address_of: Callable[[str], str | None] = self._record_refusal

    def start(self, launcher: Launcher) -> None:
        self._socket = sock = _socket.socket(fileno=launcher.sockets.pop(addresses.SOCKET))
        self._waiter = Waiter("jail-names", {sock.fileno(): self._answer}, sock.close)

    def _answer(self) -> None:
        from jail.features.loopback.owner import messages

        with contextlib.suppress(BlockingIOError):
            query, client = self._socket.recvfrom(_LARGEST_QUERY, _socket.MSG_DONTWAIT)
            if answer := messages.answer(query, self._look_up):
                self._socket.sendto(answer, _socket.MSG_DONTWAIT, client)

    def _look_up(self, name: str) -> str | None:
        if (address := self.address_of(name)) is None:
            self._unresolved.pop(name, None)
            self._unresolved[name] = next(self._count)
            if len(self._unresolved) > _MOST_NOTED:
                del self._unresolved[next(iter(self._unresolved))]
        return address

    def _record_refusal(self, name: str) -> None:
        """With no alert, since many tools look for updates and do without."""
        if name not in self._unresolved:
            with contextlib.suppress(SetupError):
                self._log.write("lookup", "medium", "refused", name)

    def mark(self) -> int:
        return next(self._count)

    def review(self, finished: Finished, mark: int) -> None:
        finished.unresolved = [name for name, at in self._unresolved.copy().items() if at > mark]

    def close(self) -> None:
        if self._waiter:
            self._waiter.close()
