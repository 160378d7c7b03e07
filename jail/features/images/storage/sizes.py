"""How large a source may be, for the caller that fetches it and the unpacker that reads it."""

from jail.errors import JailError

CHUNK, MOST = 1 << 20, 64 << 30
ADVICE = "; if you expect that, raise it with --max-size"


def largest_source(max_size: int | None) -> int:
    return max_size or MOST


def check(size: int, limit: int) -> None:
    if size > limit:
        raise JailError(f"it holds more than {limit >> 20}M, the limit for this source{ADVICE}")
