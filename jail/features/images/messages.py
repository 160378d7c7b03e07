"""What a client, the owner and the fork server send each other for a snapshot or a fork."""

from typing import Any

from jail.protocol.message import Message

# Between a client and the owner.


class Snapshot(Message):
    name: str


class SnapshotMade(Message):
    image: tuple[Any, ...]


class Fork(Message):
    pass


class ForkPrepared(Message):
    """With a descriptor that keeps the fork's image. The client opens the fork, and owns it."""

    request: bytes  # Pickled.
    warnings: list[str]


# Between the owner and the fork server.


class CopyLayer(Message):
    upper: str
    below: tuple[str, ...]  # The layers that the copy will lie on.
    destination: str
    known: str | None  # The fingerprint of the owner's last copy.


class LayerCopied(Message):
    fingerprint: str | None  # None if the files can change without changing it.
    is_new: bool  # Otherwise nothing was copied: the layer is empty, or the last copy will do.
    is_empty: bool


class LayerNotCopied(Message):
    reason: str
