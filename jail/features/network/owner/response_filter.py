"""Keeping the answers of a credential's host in a form that the mask can read. No I/O.

The host may repeat what any earlier request sent, so this holds for every request to it. The
proxy asks for answers uncompressed and in one range, and offers no HTTP/2 or WebSocket extensions.
"""

import re
import zlib
from collections.abc import Iterator

import h11

from jail.features.network.owner import fields
from jail.features.network.owner.fields import Headers
from jail.features.network.owner.mask import Mask

_PIECE = 1 << 16
_WINDOW_BITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}
_DIGESTS = (b"content-md5", b"content-digest")
_OPAQUE_PROTOCOLS = (b"h2", b"http/", b"tls")
_RANGE = re.compile(rb"bytes=(?:(\d{1,19})-(\d{1,19})?|-(\d{1,19}))", re.I)
_CONTENT_RANGE = re.compile(rb"bytes (\d{1,19})-(\d{1,19})/(?:(\d{1,19})|\*)", re.I)


class Unreadable(ConnectionError):
    """The message is the proxy's own text: it never quotes the answer."""

    def __init__(self, why: str) -> None:
        super().__init__(f"the answer {why}, so it cannot be checked for the secret")


class Body:
    """Turns the body that the server sends into the one that the client gets."""

    def __init__(self, mask: Mask) -> None:
        self._mask = mask

    def feed(self, data: bytes) -> Iterator[bytes]:
        yield self._mask.feed(data)

    def flush(self) -> bytes:
        return self._mask.flush()


class _Compressed(Body):
    """Unpacks, masks and packs again, a bounded piece at a time."""

    def __init__(self, mask: Mask, window_bits: int) -> None:
        super().__init__(mask)
        self._window_bits, self._is_empty = window_bits, True
        self._unpacker = zlib.decompressobj(window_bits)
        self._packer = zlib.compressobj(1, wbits=window_bits)

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._is_empty, more = False, bool(data)
        while more:
            if self._unpacker.eof:  # gzip may have several members.
                self._unpacker = zlib.decompressobj(self._window_bits)
            try:
                plain = self._unpacker.decompress(data, _PIECE)
            except zlib.error:
                raise Unreadable("is not compressed as it says") from None
            if self._unpacker.eof:
                data = self._unpacker.unused_data
                more = bool(data)
            else:
                data = self._unpacker.unconsumed_tail
                more = bool(data) or len(plain) == _PIECE
            packed = self._packer.compress(self._mask.feed(plain))
            yield packed + self._packer.flush(zlib.Z_SYNC_FLUSH)

    def flush(self) -> bytes:
        if self._is_empty:
            return b""
        if not self._unpacker.eof:
            raise Unreadable("ends inside its compressed data")
        return self._packer.compress(self._mask.flush()) + self._packer.flush()


class _Trimmed(Body):
    """Masks a body of `length` bytes, and passes on those at the offsets in `kept`."""

    def __init__(self, mask: Mask, length: int, kept: range) -> None:
        super().__init__(mask)
        self._length, self._kept, self._offset = length, kept, 0

    def _trim(self, data: bytes) -> bytes:
        start, stop = self._kept.start - self._offset, self._kept.stop - self._offset
        self._offset += len(data)
        return data[max(0, start) : max(0, stop)]

    def feed(self, data: bytes) -> Iterator[bytes]:
        yield self._trim(self._mask.feed(data))

    def flush(self) -> bytes:
        rest = self._trim(self._mask.flush())
        if self._offset != self._length:
            raise Unreadable("is not as long as its range")
        return rest


def is_readable_protocol(protocol: bytes) -> bool:
    """HTTP/2 and TLS would carry further requests, and their answers, past the mask."""
    return not protocol.lower().startswith(_OPAQUE_PROTOCOLS)


def check_switch(answer: h11.InformationalResponse) -> None:
    if not all(map(is_readable_protocol, fields.members(answer, b"upgrade"))):
        raise Unreadable("switches to HTTP/2 or TLS")
    if fields.members(answer, b"sec-websocket-extensions"):
        raise Unreadable("uses a WebSocket extension")


class ResponseFilter:
    """One request, and its answer.

    A byte range could cut a secret into pieces that the mask does not know. So the server is
    asked for a margin on both sides, which is masked with the rest and then cut off.
    """

    def __init__(self, request: h11.Request, mask: Mask) -> None:
        self._mask, self._method = mask, request.method
        self._asked = b",".join(fields.values(request, b"range"))
        self._range = _RANGE.fullmatch(self._asked)

    def request_headers(self, headers: Headers) -> Headers:
        headers = fields.without(headers, b"sec-websocket-extensions", b"accept-encoding")
        if b"bytes" in self._asked.lower():  # Asked for several ranges, the server sends it all.
            headers = fields.without(headers, b"range")
        if self._range:
            headers.append((b"Range", self._widened(*self._range.groups())))
        return [*headers, (b"Accept-Encoding", b"identity")]

    def _widened(self, first: bytes | None, last: bytes | None, suffix: bytes | None) -> bytes:
        margin = self._mask.longest
        if first is None:
            return b"bytes=-%d" % (int(suffix or 0) + margin)
        start = b"bytes=%d-" % max(0, int(first) - margin)
        return start if last is None else b"%s%d" % (start, int(last) + margin)

    def answer(self, answer: h11.Response, headers: Headers) -> tuple[int, Headers, Body]:
        """The status, headers and body for the client. Raises Unreadable."""
        status, codings = answer.status_code, fields.tokens(answer, b"content-encoding")
        has_body = self._method != b"HEAD" and status not in (204, 304)
        is_compressed = has_body and bool(set(codings) - {b"identity"})
        if self._is_partial(answer):
            if is_compressed:
                raise Unreadable("is a part of compressed data")
            return self._partial(answer, headers)
        if not is_compressed:
            return status, headers, Body(self._mask)
        if len(codings) > 1 or codings[0] not in _WINDOW_BITS:
            raise Unreadable("is compressed, and not with gzip or deflate alone")
        stale = (b"content-length", b"accept-ranges", b"digest", b"repr-digest", *_DIGESTS)
        body = _Compressed(self._mask, _WINDOW_BITS[codings[0]])
        return status, fields.without(headers, *stale), body

    def _is_partial(self, answer: h11.Response) -> bool:
        """Whether it holds a range of bytes. APIs also use 206 for a page of whole items."""
        given = b",".join(fields.values(answer, b"content-range")).lower()
        if answer.status_code == 206:
            return not given or b"bytes" in given
        found = _CONTENT_RANGE.fullmatch(given)
        if answer.status_code != 200 or self._method != b"GET" or not found:
            return False
        return int(found[1]) > 0 or int(found[2]) + 1 != int(found[3] or 0)

    def _partial(self, answer: h11.Response, headers: Headers) -> tuple[int, Headers, Body]:
        given = _CONTENT_RANGE.fullmatch(b",".join(fields.values(answer, b"content-range")))
        if not (given and self._range):
            raise Unreadable("is not the one range of bytes that was asked for")
        sent = range(int(given[1]), int(given[2]) + 1)
        size = int(given[3]) if given[3] else None
        start, stop = _wanted(self._range, sent.stop if size is None else size)
        headers = fields.without(
            headers, b"content-range", b"content-length", b"transfer-encoding", *_DIGESTS
        )
        if size is not None and start >= stop:  # Only the margin exists.
            headers += [(b"Content-Range", b"bytes */%d" % size), (b"Content-Length", b"0")]
            return 416, headers, _Trimmed(self._mask, self._length(sent), range(0))
        if sent.stop != size:  # A server may send less than it was asked for.
            stop = min(stop, sent.stop - self._mask.longest)
        if start >= stop or sent.start > max(0, start - self._mask.longest):
            raise Unreadable("lacks the bytes around the range")
        headers.append((b"Content-Range", b"bytes %d-%d/%s" % (start, stop - 1, given[3] or b"*")))
        if not fields.values(answer, b"transfer-encoding"):
            headers.append((b"Content-Length", b"%d" % (stop - start)))
        kept = range(start - sent.start, stop - sent.start)
        return answer.status_code, headers, _Trimmed(self._mask, self._length(sent), kept)

    def _length(self, sent: range) -> int:
        return 0 if self._method == b"HEAD" else sent.stop - sent.start


def _wanted(asked: re.Match[bytes], size: int) -> tuple[int, int]:
    """The start and stop of the client's range in a resource of this size."""
    first, last, suffix = asked.groups()
    if suffix:
        return max(0, size - int(suffix)), size
    return int(first), min(size, int(last) + 1) if last else size
