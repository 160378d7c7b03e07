"""What a kernel sends is hostile."""

import base64
import json

import pytest
from pictures import chunk, picture

from jail.agents import png
from jail.agents.cell import MAX_IMAGES, MAX_RESULTS, Cell, Garbled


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
    for byte in line("stdout", "é\n\ud800") + line("traceback", "\x1b[31mred") + line("done"):
        cell.feed(bytes([byte]))
    assert (cell.text("stdout"), cell.error().traceback) == ("é\n?", "red")
    assert cell.done and cell.failed


@pytest.mark.parametrize(
    "data",
    [
        b"[]\n",
        line("stdout", ["a"]),
        line("pickle"),
        line("stdout", cell=2),
        line("done") + line("stdout"),
        line("stdout", "x").replace(b'"x"', b'"\xff"'),
        line("stdout", "x").replace(b'"x"', b'"x", "more": "y"'),
    ],
)
def test_anything_else_breaks_the_protocol(data):
    with pytest.raises(Garbled):
        Cell(1, 100).feed(data)


def test_figures_are_counted():
    cell = Cell(1, 100)
    cell.feed((line("plain", "x") + line("display")) * 100)
    cell.feed((line("png", base64.b64encode(picture()).decode()) + line("display")) * 20)
    assert [result.png for result in cell.results[MAX_RESULTS:]] == [picture()] * MAX_IMAGES
    assert "of 20 figures" in cell.figure_notes()[0]


def test_results_are_bounded_but_the_value_is_kept():
    cell = Cell(1, 100)
    cell.feed((line("html", "x" * 100_000) + line("plain", "x") + line("display")) * 100)
    cell.feed((line("plain", "v" * 101) + line("value")) * 100)
    assert len(cell.results) == MAX_RESULTS + 1 and cell.results[-1].is_value
    assert sum(len(result.html or "") for result in cell.results) <= 4 << 20
    assert cell.value == "v" * 100 and cell.truncated() == ("output", "results", "value")


BAD_JSON = {
    "broken": "{",
    "nan": "[NaN]",
    "infinite": "1e999",
    "digits": "1" * 5000,
    "surrogate": '{"\\ud800": 1}',
    "deep": "[" * 60 + "]" * 60,
    "deeper": "[" * 100_000,
    "large": json.dumps([0] * 400_000),
}


@pytest.mark.parametrize("fault", BAD_JSON)
def test_json_that_could_hurt_the_caller_is_left_out(fault):
    cell = Cell(1, 100)
    cell.feed(line("json", BAD_JSON[fault]) + line("display"))
    cell.feed(line("json", '{"a": [1]}') + line("display"))
    assert [result.json for result in cell.results] == [{"a": [1]}]
    assert cell.truncated() == ("results",)
