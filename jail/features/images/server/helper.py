"""The fork server's share in images: it starts the processes that copy and delete layers."""

import contextlib
import os
from functools import partial

from jail.features.images.messages import CopyLayer
from jail.linux import forks
from jail.linux.descriptors import close_all
from jail.protocol.channel import Channel
from jail.protocol.message import Message
from jail.protocol.spec import Spec, Supplied
from jail.server.helper import ServedJail
from jail.server.succession import Successor, Work


class LayerHelper(Successor):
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
        if layer := jail.supplied.layer_directory:
            delete = partial(_clear_up, jail.spec, jail.supplied)
            self.follow_owner(jail, Work("jail-delete", partial(os.path.exists, layer), delete))


def _clear_up(spec: Spec, supplied: Supplied) -> None:
    from jail.features.images import reclaiming
    from jail.features.images.storage import rights

    assert supplied.layer_directory
    tools = rights.Tools(spec.bwrap[0], spec.id_maps)
    rights.remove(supplied.layer_directory, tools)
    if spec.id_maps:
        reclaiming.sweep(os.path.dirname(os.path.dirname(supplied.layer_directory)), tools)
