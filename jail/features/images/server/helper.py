"""The fork server's share in images: it starts the processes that copy and delete layers."""

import collections
import contextlib
import functools
import os
import time

from jail.features.images.messages import CopyLayer
from jail.linux import forks
from jail.linux.descriptors import close_all, closing, readable
from jail.linux.loop import Loop
from jail.protocol.channel import Channel
from jail.protocol.message import Message
from jail.protocol.spec import Spec, Supplied
from jail.server.helper import Helper, ServedJail

_TIME_TO_DIE = 0.5


class LayerHelper(Helper):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        # For each jail that has just ended: when to look at it, and a pidfd of its owner.
        self._ended: collections.deque[tuple[float, int, ServedJail]] = collections.deque()

    def take_request(
        self, jail: ServedJail | None, request: Message, init: int, fds: list[int]
    ) -> None:
        from jail.features.images.server import snapshots

        def work() -> None:
            assert isinstance(request, CopyLayer)
            snapshots.serve(request, Channel.adopt(fds[0]), init, fds[1])

        with contextlib.suppress(OSError):  # The owner sees the request's channel close.
            self.loop.watch_child(forks.start("jail-snapshot", work, fds))
        close_all(fds)

    def clear_up(self, jail: ServedJail) -> None:
        """An owner that was killed may have closed its channels, and not yet be dead."""
        if jail.supplied.layer_directory:
            self._ended.append((time.monotonic() + _TIME_TO_DIE, os.dup(jail.owner), jail))

    def due(self) -> float | None:
        return self._ended[0][0] if self._ended else None

    def look(self) -> None:
        """Should this fail too, the next jail's sweep has it."""
        deadline, owner, jail = self._ended.popleft()
        with closing(owner), contextlib.suppress(OSError):
            is_left = os.path.exists(jail.supplied.layer_directory or "")
            if is_left and readable(owner, max(deadline - time.monotonic(), 0)):
                work = functools.partial(_clear_up, jail.spec, jail.supplied)
                self.loop.watch_child(forks.start("jail-delete", work, []))

    def close(self) -> None:
        while self._ended:
            self.look()


def _clear_up(spec: Spec, supplied: Supplied) -> None:
    from jail.features.images import reclaiming
    from jail.features.images.storage import rights

    assert supplied.layer_directory
    tools = rights.Tools(spec.bwrap[0], spec.id_maps)
    rights.remove(supplied.layer_directory, tools)
    if spec.id_maps:
        reclaiming.sweep(os.path.dirname(os.path.dirname(supplied.layer_directory)), tools)
