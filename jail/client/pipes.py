"""What every reader of a command's output needs."""

from __future__ import annotations

import os

from jail.linux.descriptors import readable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

CHUNK = 1 << 16
AUDITED = 1 << 14  # Of each stream. More than a record holds, so that redaction precedes the cut.
_MOST_IN_A_PIPE = 1 << 20  # The kernel's default for fs.pipe-max-size.


def read(fd: int) -> bytes | None:
    """A chunk from a non-blocking pipe or pty: b"" at its end, and None if it is empty for now."""
    try:
        return os.read(fd, CHUNK)
    except BlockingIOError:  # The command can empty its own pipe.
        return None
    except OSError:  # A pty ends in EIO.
        return b""


def leftovers(fd: int) -> Iterator[bytes]:
    """What a finished command left in a pipe, then b"" if nobody else still writes to it.

    Bounded, as a detached grandchild may hold the pipe and never stop.
    """
    room = _MOST_IN_A_PIPE
    while room >= 0 and readable(fd, 0) and (chunk := read(fd)) is not None:
        yield chunk
        if not chunk:
            return
        room -= len(chunk)


def for_audit(stream: bytes) -> bytes:
    half = AUDITED // 2
    return stream if len(stream) <= AUDITED else stream[:half] + stream[-half:]
