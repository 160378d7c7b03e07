"""Starring secrets out of what a server sends. No I/O."""

import base64
import html
import json
import re
import string
import urllib.parse
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_PRINTABLE = bytes(range(32, 127))
_TOKEN = f"{string.ascii_letters}{string.digits}-._~+/=".encode()
_ESCAPED_TOKEN = _TOKEN + b"%\\"
_URL_SAFE = bytes.maketrans(b"+/", b"-_")
_SHORTEST_ENCODED = 4  # The encodings of a shorter value turn up by chance in ordinary data.
_MOST_GROWTH = 6  # No spelling is longer than this many times the value: `"` becomes `&quot;`.


class Spelling(NamedTuple):
    """Text to look for, and how many characters on each side hold a few bits of the secret."""

    text: bytes
    before: int = 0
    after: int = 0


def _in_base64(value: bytes) -> Iterator[Spelling]:
    """The characters that the value alone decides, wherever in the encoded text it lies."""
    for offset in range(3):
        start, spare_start = divmod(8 * offset, 6)
        end, spare_end = divmod(8 * (offset + len(value)), 6)
        before, after = min(spare_start, 1), min(spare_end, 1)
        text = base64.b64encode(bytes(offset) + value)[start + before : end]
        yield Spelling(text, before, after)
        yield Spelling(text.translate(_URL_SAFE), before, after)


def _escaped(plain: bytes) -> set[bytes]:
    """As it is, and as URLs, JSON and HTML usually quote it."""
    text = plain.decode()
    in_urls = {
        urllib.parse.quote(text),
        urllib.parse.quote(text, safe=""),
        urllib.parse.quote_plus(text),
    }
    in_urls |= {re.sub("%..", lambda escape: escape[0].lower(), url) for url in in_urls}
    in_json = json.dumps(text)[1:-1]
    forms = {text, *in_urls, in_json, in_json.replace("/", "\\/"), html.escape(text)}
    return {form.encode() for form in forms}


def _spellings(value: bytes) -> set[Spelling]:
    forms = {Spelling(value)}
    if len(value) >= _SHORTEST_ENCODED:
        forms.update(_in_base64(value))
        forms.update(Spelling(digits.encode()) for digits in (value.hex(), value.hex().upper()))
    return {form._replace(text=text) for form in forms for text in _escaped(form.text)}


class Mask:
    """Stars out secrets in a stream, however it is cut up, without changing its length.

    It works from the values alone, so it also finds what another jail sent on another day.
    """

    def __init__(self, values: Iterable[bytes]) -> None:
        values = list(values)
        self._spellings = {spelling for value in values for spelling in _spellings(value)}
        # A jail can measure this, so it follows from the values' lengths and nothing else.
        self.longest = _MOST_GROWTH * max(map(len, values), default=0)
        self._alphabet = _PRINTABLE if b"".join(values).strip(_TOKEN) else _ESCAPED_TOKEN
        self._held = self._held_starred = b""

    def whole(self, data: bytes) -> bytes:
        return self._star(data, data)

    def _star(self, original: bytes, shown: bytes) -> bytes:
        """Searches the original, so that starring one secret cannot hide one that overlaps it."""
        result = bytearray(shown)
        for text, before, after in self._spellings:
            at = original.find(text)
            while at >= 0:
                start, end = max(0, at - before), min(len(result), at + len(text) + after)
                result[start:end] = b"*" * (end - start)
                at = original.find(text, at + 1)
        return bytes(result)

    def feed(self, data: bytes) -> bytes:
        """Holds back an ending that could begin any secret of this length and alphabet.

        The client sees where the stream is cut. If that depended on the value, it could have a
        server repeat its guesses, and learn the value a character at a time.
        """
        if not self._spellings:
            return data
        original = self._held + data
        starred = self._star(original, self._held_starred + data)
        earliest = max(0, len(original) - self.longest + 1)
        cut = earliest + len(original[earliest:].rstrip(self._alphabet))
        self._held, self._held_starred = original[cut:], starred[cut:]
        return starred[:cut]

    def flush(self) -> bytes:
        rest, self._held, self._held_starred = self._held_starred, b"", b""
        return rest
