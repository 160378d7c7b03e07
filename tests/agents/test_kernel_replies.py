"""What a kernel sends is hostile."""

import base64
import json
import struct
import zlib

import pytest

from jail.agents import png
from jail.agents.cell import MAX_IMAGES, Cell, Garbled


def chunk(kind, body=b""):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def picture(width=2, height=2, rows=None, extra=b"", colour=0):
    header = chunk(b"IHDR", struct.pack(">IIBB3x", width, height, 8, colour))
    pixels = chunk(b"IDAT", zlib.compress(rows or bytes(height * (1 + width))))
    return b"\x89PNG\r\n\x1a\n" + header + extra + pixels + chunk(b"IEND")


def line(kind, data="", cell=1):
    return json.dumps({"cell": cell, "kind": kind, "data": data}).encode() + b"\n"


def test_a_picture_keeps_only_its_pixels():
    assert png.cleaned(picture(extra=chunk(b"tEXt", b"a\0b")) + b"<script>") == picture()
    assert png.cleaned(picture(3000, 1000)) == picture(3000, 1000)


BAD_PICTURES = {
    "truncated": picture()[:-1],
    "checksum": picture().replace(b"IDAT", b"IDAU"),
    "wide": picture(8001, 1),
    "vast": picture(8000, 8000, rows=b"\0"),
    "empty": picture(0, 1),
    "bomb": picture(rows=bytes(10**7)),
    "short": picture(rows=bytes(5)),
    "filter": picture(rows=b"\0\0\0\x09\0\0"),
    "no palette": picture(colour=3),
    "two headers": picture(extra=picture()[8:33]),
    "no header": picture()[:8] + chunk(b"IEND"),
    "heavy": picture() + bytes(png.MAX_BYTES),
}


@pytest.mark.parametrize("fault", BAD_PICTURES)
def test_a_bad_picture_is_rejected(fault):
    with pytest.raises(ValueError):
        png.cleaned(BAD_PICTURES[fault])


def test_lines_may_arrive_in_any_pieces():
    cell = Cell(1, 100)
    for byte in line("text", "é\n\ud800") + line("error", "\x1b[31mred") + line("done"):
        cell.feed(bytes([byte]))
    assert (cell.shown("text", 100), cell.shown("error", 100)) == ("é\n?", "red")
    assert cell.done and cell.failed


@pytest.mark.parametrize(
    "data",
    [
        b"[]\n",
        line("text", ["a"]),
        line("pickle"),
        line("text", cell=2),
        line("done") + line("text"),
        line("text", "x").replace(b'"x"', b'"\xff"'),
        line("text", "x").replace(b'"x"', b'"x", "more": "y"'),
    ],
)
def test_anything_else_breaks_the_protocol(data):
    with pytest.raises(Garbled):
        Cell(1, 100).feed(data)


def test_figures_are_counted():
    cell = Cell(1, 100)
    cell.feed(line("image", base64.b64encode(picture()).decode()) * 20)
    assert cell.images == [picture()] * MAX_IMAGES and "of 20 figures" in cell.figure_notes()
