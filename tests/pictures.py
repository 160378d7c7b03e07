"""PNG files, built by hand."""

import struct
import zlib


def chunk(kind, body=b""):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def picture(width=2, height=2, rows=None, extra=b"", colour=0):
    header = chunk(b"IHDR", struct.pack(">IIBB3x", width, height, 8, colour))
    pixels = chunk(b"IDAT", zlib.compress(rows or bytes(height * (1 + width))))
    return b"\x89PNG\r\n\x1a\n" + header + extra + pixels + chunk(b"IEND")
