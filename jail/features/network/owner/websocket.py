"""Masking a server's WebSocket messages (RFC 6455)."""

from collections.abc import AsyncIterator

from jail.features.network.owner.mask import Mask
from jail.features.network.owner.response_filter import Unreadable
from jail.features.network.owner.streams import Stream

_FINAL, _RESERVED, _CONTROL, _OPCODE, _CONTINUATION = 0x80, 0x70, 0x08, 0x0F, 0
_SCRAMBLED = 0x80  # The RFC's "masked" bit, which only a client may set.
_LONGEST_CONTROL = 125


def _head(first: int, length: int) -> bytes:
    if length < 126:
        return bytes([first, length])
    if length < 1 << 16:
        return bytes([first, 126]) + length.to_bytes(2)
    return bytes([first, 127]) + length.to_bytes(8)


async def _read_head(source: Stream) -> tuple[int, int]:
    first, length = await source.read_exactly(2)
    if first & _RESERVED or length & _SCRAMBLED:
        raise Unreadable("has an encoded WebSocket frame")
    if length > _LONGEST_CONTROL:
        if first & _CONTROL:
            raise Unreadable("has an oversized WebSocket control frame")
        length = int.from_bytes(await source.read_exactly(2 if length == 126 else 8))
    return first, length


async def _payload(source: Stream, left: int) -> AsyncIterator[bytes]:
    while left:
        if not (data := await source.read(left)):
            raise ConnectionResetError("the connection ended inside a WebSocket frame")
        left -= len(data)
        yield data


async def pump_masked(source: Stream, sink: Stream, mask: Mask) -> None:
    """Nothing is held past the end of a message: the client waits for it."""
    in_fragments = False
    while await source.fill():
        first, length = await _read_head(source)
        if first & _CONTROL:  # It may come between the fragments of a message.
            await sink.write(_head(first, length) + mask.whole(await source.read_exactly(length)))
        elif in_fragments != (first & _OPCODE == _CONTINUATION):
            raise Unreadable("has WebSocket fragments out of order")
        elif first & _FINAL and not in_fragments:
            await sink.write(_head(first, length))
            async for data in _payload(source, length):
                await sink.write(mask.feed(data))
            await sink.write(mask.flush())
        else:
            await _pass_fragment(first, _payload(source, length), sink, mask)
            in_fragments = not first & _FINAL
    await sink.finish_like(source)


async def _pass_fragment(
    first: int, payload: AsyncIterator[bytes], sink: Stream, mask: Mask
) -> None:
    """What the mask holds back moves to a later fragment, as section 5.4 lets a proxy do."""
    if first & _OPCODE != _CONTINUATION:
        await sink.write(_head(first, 0))
    async for data in payload:
        if masked := mask.feed(data):
            await sink.write(_head(_CONTINUATION, len(masked)) + masked)
    if first & _FINAL:
        rest = mask.flush()
        await sink.write(_head(_FINAL | _CONTINUATION, len(rest)) + rest)
