"""Which header and trailer fields an intermediary passes on (RFC 9110, 7.6.1). No I/O."""

import h11

Headers = list[tuple[bytes, bytes]]
Head = h11.Request | h11.Response | h11.InformationalResponse

_HOP_BY_HOP = {
    b"connection",
    b"keep-alive",
    b"proxy-authenticate",
    b"proxy-authentication-info",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"upgrade",
}
_FRAMING = {b"content-length", b"transfer-encoding"}


def values(head: Head, name: bytes) -> list[bytes]:
    return [value for found, value in head.headers if found == name]


def members(head: Head, name: bytes) -> list[bytes]:
    """The items of a comma-separated field, over all of its lines."""
    items = (item.strip() for value in values(head, name) for item in value.split(b","))
    return [item for item in items if item]


def tokens(head: Head, name: bytes) -> list[bytes]:
    return [item.lower() for item in members(head, name)]


def without(headers: Headers, *names: bytes) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]


def replaced(headers: Headers, new: Headers) -> Headers:
    return [*new, *without(headers, *(name.lower() for name, _ in new))]


def is_framed_twice(head: Head) -> bool:
    """With both fields, two parsers can disagree on where the message ends."""
    return all(values(head, name) for name in _FRAMING)


def end_to_end(head: Head) -> Headers:
    # The body goes on in the framing that it came in, so `Connection` cannot remove that.
    dropped = _HOP_BY_HOP | (set(tokens(head, b"connection")) - _FRAMING)
    if is_framed_twice(head):
        dropped.add(b"content-length")
    return without(head.headers.raw_items(), *dropped)


def trailers(head: Head, end: h11.EndOfMessage) -> Headers:
    """Without fields that would reframe or reroute the message if a recipient merged them."""
    dropped = {*_HOP_BY_HOP, *_FRAMING, b"host", *tokens(head, b"connection")}
    return without(end.headers.raw_items(), *dropped)


def next_hop(*, close: bool, upgrade: list[bytes], options: Headers | None = None) -> Headers:
    """The proxy's own hop-by-hop fields, and the `Connection` field that names them."""
    headers = list(options or ())
    if upgrade:
        headers.append((b"Upgrade", b", ".join(upgrade)))
    names = [name for name, _ in headers]
    if close:
        names.append(b"close")
    if names:
        headers.append((b"Connection", b", ".join(names)))
    return headers
