"""What the owner and the fork server send each other about a jail's covers."""

from typing import NamedTuple

from jail.linux.proc import Ids
from jail.protocol.launcher import Packed
from jail.protocol.message import Message
from jail.protocol.spec import CoverKind


class Cover(NamedTuple):
    """A mount inside a grant that the fork server puts back whenever the host replaces the file."""

    target: str
    kind: CoverKind
    source: str  # The target's path on the host.
    grant: str  # The outermost directory above it that the host can change.
    is_overlaid: bool  # The jail may have its directory through an overlay.
    content: str = ""  # What a BLANK one reads as.
    # The device and inode of a directory that jail mounts above it, in place of the host's.
    # What the jail has at `target` is then not the host's file, and needs no cover.
    copy_above: tuple[int, ...] = ()

    def packed(self) -> Packed:
        return self.target, self.kind.value, *self[2:]

    @classmethod
    def unpacked(cls, plain: Packed) -> "Cover":
        return cls(plain[0], CoverKind(plain[1]), *plain[2:])


class KeepCovers(Message):
    """Closing the channel ends the jail."""

    covers: list[Packed]
    account: Ids | None
    began_ns: int  # By the clock of file times, before the jail was built.


class AddCovers(Message):
    """If it brings a channel, that is closed once every cover has been checked."""

    covers: list[Packed]


class Covered(Message):
    targets: list[str]


class CoversPolled(Message):
    """The user has run out of inotify instances or watches."""

    limit: str  # Its name in fs.inotify.


class CoversFailed(Message):
    reason: str
