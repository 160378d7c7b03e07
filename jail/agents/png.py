"""Checking a picture that jailed code made, before any image library meets it. Pure."""

import struct
import zlib
from collections.abc import Iterator

MAX_BYTES = 3 << 20
MAX_SIDE = 8000
MAX_PIXELS = 16_000_000
SIGNATURE = b"\x89PNG\r\n\x1a\n"
_KEPT = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
# For each colour type: samples in a pixel, and the depths that it may have.
_COLOURS = {
    0: (1, (1, 2, 4, 8, 16)),
    2: (3, (8, 16)),
    3: (1, (1, 2, 4, 8)),
    4: (2, (8, 16)),
    6: (4, (8, 16)),
}


def cleaned(data: bytes) -> bytes:
    """The same picture with nothing but its pixels. Raises ValueError."""
    if len(data) > MAX_BYTES:
        raise ValueError(f"larger than {MAX_BYTES >> 20} MiB")
    if not data.startswith(SIGNATURE):
        raise ValueError("not a PNG")
    chunks = [chunk for chunk in _chunks(data) if chunk[4:8] in _KEPT]
    kinds = [chunk[4:8] for chunk in chunks]
    once = all(kinds.count(kind) <= 1 for kind in _KEPT if kind != b"IDAT")
    if not once or kinds != sorted(kinds, key=_KEPT.index) or kinds[0] != b"IHDR":
        raise ValueError("its chunks are out of order")
    pixels = b"".join(chunk[8:-4] for chunk in chunks if chunk[4:8] == b"IDAT")
    _check_rows(pixels, *_shape(chunks[0][8:-4], b"PLTE" in kinds))
    return b"".join([SIGNATURE, *chunks])


def _chunks(data: bytes) -> Iterator[bytes]:
    start, chunk = len(SIGNATURE), b""
    while chunk[4:8] != b"IEND":
        size = 12 + int.from_bytes(data[start : start + 4])
        chunk, start = data[start : start + size], start + size
        if len(chunk) != size or zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
            raise ValueError("a chunk is damaged")
        if size - 12 > {b"PLTE": 768, b"tRNS": 256, b"IEND": 0}.get(chunk[4:8], MAX_BYTES):
            raise ValueError("a chunk is too long")
        yield chunk


def _shape(header: bytes, has_palette: bool) -> tuple[int, int]:
    """The number of rows, and the bytes in each."""
    if len(header) != 13 or any(header[10:]):
        raise ValueError("its header is damaged, or it is interlaced")
    width, height, depth, colour = struct.unpack(">IIBB", header[:10])
    samples, depths = _COLOURS.get(colour, (0, ()))
    if depth not in depths or not width * height or (colour == 3 and not has_palette):
        raise ValueError("its header is damaged")
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise ValueError(f"too large, at {width} by {height} pixels")
    return height, 1 + (width * samples * depth + 7) // 8


def _check_rows(packed: bytes, rows: int, size: int) -> None:
    """A few rows at a time, so that a small file cannot unpack into much memory."""
    inflater, step = zlib.decompressobj(), (1 << 20) // size
    try:
        for first in range(0, rows, step):
            wanted = min(step, rows - first) * size
            band, packed = inflater.decompress(packed, wanted), inflater.unconsumed_tail
            if len(band) != wanted or max(band[::size]) > 4:  # A row starts with its filter.
                raise ValueError("its pixels are damaged")
        if inflater.decompress(packed, 1) or not inflater.eof or inflater.unused_data:
            raise ValueError("it has more data than pixels")
    except zlib.error:
        raise ValueError("its pixels are damaged") from None
