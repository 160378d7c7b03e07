"""Finding `_method` in a POST's body, from which web frameworks take the request's method."""

import re
import zlib
from collections.abc import Iterator
from urllib.parse import unquote_plus

import h11

from jail.features.network.owner import fields
from jail.features.network.owner.connector import Refused

_HAS_FIELDS = re.compile(rb"^$|form|multipart|json", re.I)
_OTHER_CHARSET = re.compile(
    rb"""charset(?!\s*=\s*"?(utf-?8|us-ascii|iso-8859-1)"?\s*(;|$))""", re.I
)
_FIELD = re.compile(r"""[&;"'= \\\[\]][_.]method["'=;\[\]\r\0]""", re.I)
_OVERLAP = 512  # Enough for that field in UTF-32, with every character escaped.
_PIECE, _MOST_UNPACKED = 1 << 20, 32 << 20


def may_be_in(request: h11.Request) -> bool:
    return any(map(_HAS_FIELDS.search, fields.values(request, b"content-type") or [b""]))


class Screen:
    """Raises Refused at that field, and for a body in which it could not find one."""

    def __init__(self, request: h11.Request, target: str) -> None:
        self._target, self._last, self._unpacked = target, "&", 0
        codings = [
            each for each in fields.tokens(request, b"content-encoding") if each != b"identity"
        ]
        has_other_charset = any(map(_OTHER_CHARSET.search, fields.values(request, b"content-type")))
        if has_other_charset or codings not in ([], [b"gzip"], [b"deflate"]):
            raise self._unreadable()
        self._unpacker = zlib.decompressobj(32 + zlib.MAX_WBITS) if codings else None

    def _unreadable(self) -> Refused:
        rule = "jail cannot read its body, which could make it another request"
        return Refused(self._target, rule, "send it uncompressed, in UTF-8")

    def check(self, piece: bytes) -> None:
        for plain in self._plain(piece):
            text = self._last + plain.decode("latin-1")
            self._last = text[-_OVERLAP:]
            for reading in {text, text.replace("\0", "")}:  # JSON parsers detect UTF-16.
                if _FIELD.search(unquote_plus(re.sub(r"\\u00(?=\w\w)", "%", reading))):
                    rule = "its body has the field _method, which could make it another request"
                    raise Refused(self._target, rule, "send the method that you mean")

    def _plain(self, piece: bytes) -> Iterator[bytes]:
        if self._unpacker is None:
            yield piece
            return
        while True:
            try:
                plain = self._unpacker.decompress(piece, _PIECE)
            except zlib.error:
                raise self._unreadable() from None
            self._unpacked += len(plain)
            if self._unpacker.unused_data or self._unpacked > _MOST_UNPACKED:
                raise self._unreadable()
            yield plain
            if not (piece := self._unpacker.unconsumed_tail) and len(plain) < _PIECE:
                return
