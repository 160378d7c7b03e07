"""Git's name for an object."""

import hashlib


def object_id(kind: bytes, content: bytes, like: str) -> str:
    """By the hash function that made the id `like`."""
    name = "sha256" if len(like) == 64 else "sha1"
    return hashlib.new(
        name, b"%s %d\0%s" % (kind, len(content), content), usedforsecurity=False
    ).hexdigest()
