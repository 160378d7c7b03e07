"""The server's side of a SOCKS5 CONNECT (RFC 1928)."""

import ipaddress

from jail.features.network.owner.streams import Stream
from jail.policy.hosts import Destination, normalise

VERSION = b"\x05"
SUCCEEDED, FAILED, NOT_ALLOWED, UNREACHABLE, UNSUPPORTED = 0, 1, 2, 4, 7
_CONNECT, _NAME, _ADDRESS_SIZES = 1, 3, {1: 4, 4: 16}


def reply(code: int) -> bytes:
    return bytes([5, code, 0, 1]) + bytes(6)


async def read_request(client: Stream) -> Destination:
    """Raises ValueError for anything but a well-formed CONNECT: no BIND, and no UDP."""
    _, count = await client.read_exactly(2)
    if 0 not in await client.read_exactly(count):
        await client.write(b"\x05\xff")
        raise ValueError("the SOCKS client insists on authenticating")
    await client.write(b"\x05\x00")
    _, command, _, kind = await client.read_exactly(4)
    if command != _CONNECT or kind not in (_NAME, *_ADDRESS_SIZES):
        await client.write(reply(UNSUPPORTED))
        raise ValueError("only SOCKS CONNECT is supported")
    if kind == _NAME:
        host = (await client.read_exactly((await client.read_exactly(1))[0])).decode()
    else:
        host = str(ipaddress.ip_address(await client.read_exactly(_ADDRESS_SIZES[kind])))
    if not (port := int.from_bytes(await client.read_exactly(2))):
        await client.write(reply(FAILED))
        raise ValueError("0 is not a port")
    return Destination(normalise(host), port)
