"""Copying a running jail's layer, in a helper process, while its commands are paused."""

from jail.errors import JailError
from jail.features.images.messages import CopyLayer, LayerCopied, LayerNotCopied
from jail.features.images.storage import changes, copying
from jail.linux import inodes, namespaces
from jail.linux.descriptors import readable
from jail.protocol.channel import Channel
from jail.server.pausing import Pause
from jail.text import printable

_ATTEMPTS = 3


def serve(request: CopyLayer, owner: Channel, init: int, init_pidfd: int) -> None:
    try:
        namespaces.take_rights_over(init)
        pause = Pause(init)
        if readable(init_pidfd, 0):  # Then the pid may be another's by now.
            raise JailError("the jail has ended")
        try:
            owner.offer(_copy(request, pause))
        finally:
            pause.end()
    except (JailError, OSError) as error:
        owner.offer(LayerNotCopied(printable(str(error))))


def _copy(request: CopyLayer, pause: Pause) -> LayerCopied:
    """A client's `write_file` is not paused, so the copy counts only if nothing changed."""
    for _ in range(_ATTEMPTS):
        pause.begin()
        try:
            before = copying.fingerprint(request.upper)
            inodes.wait_out_tick(before.newest_ns)
            digest = None if pause.has_shared_mappings() else before.digest
            if not before.entries or (digest and digest == request.known):
                return LayerCopied(digest, is_new=False, is_empty=not before.entries)
            copying.merge([request.upper], request.below, request.destination)
            if copying.fingerprint(request.upper) == before:
                return LayerCopied(digest, is_new=True, is_empty=False)
        except (FileNotFoundError, NotADirectoryError):
            pass
        changes.delete(request.destination)
    raise JailError("its files kept changing while it was paused")
