"""The few nftables rules that jail writes, and the queue in which a packet waits for a verdict.

The numbers are those of linux/netfilter/nf_tables.h and nfnetlink_queue.h. An expression loads
one register, or compares it, and a rule goes on while its comparisons hold.
"""

import struct
from _socket import AF_INET, AF_INET6, IPPROTO_TCP, SocketType  # `socket` is slow to import.
from collections.abc import Iterator, Sequence

from jail.linux import netlink
from jail.linux.netlink import attribute, nested

PROTOCOL = 12  # NETLINK_NETFILTER
_TABLE, _BOTH_FAMILIES, _OUTPUT_HOOK = "jail", 1, 3
_TABLES, _NEW_TABLE, _NEW_CHAIN, _NEW_RULE, _BEGIN, _END = 10, 0xA00, 0xA03, 0xA06, 16, 17
_PACKET, _VERDICT, _CONFIGURE_QUEUE = 0x300, 0x301, 0x302
_DROP, _ACCEPT = 0, 1
_META_MARK, _META_FAMILY, _META_PROTOCOL = 3, 15, 16
_IP_HEADER, _TCP_HEADER = 1, 2
_SYN, _ACK = 0x02, 0x10
_SOL_NETLINK, _NO_ENOBUFS = 270, 5


def _number(kind: int, value: int) -> bytes:
    return attribute(kind, struct.pack(">i", value))


def _text(kind: int, value: str) -> bytes:
    return attribute(kind, value.encode() + b"\0")


def _data(kind: int, value: bytes) -> bytes:
    return nested(kind, attribute(1, value))


def _expression(name: str, *attributes: bytes) -> bytes:
    return nested(1, _text(1, name), nested(2, *attributes))


def _equals(value: bytes) -> bytes:
    return _expression("cmp", _number(1, 1), _number(2, 0), _data(3, value))


def _meta_is(key: int, value: bytes) -> bytes:
    return _expression("meta", _number(1, 1), _number(2, key)) + _equals(value)


def _load(header: int, offset: int, length: int) -> bytes:
    where = _number(2, header) + _number(3, offset) + _number(4, length)
    return _expression("payload", _number(1, 1), where)


def _is_family(family: int) -> bytes:
    return _meta_is(_META_FAMILY, bytes([family]))


def has_mark(mark: int) -> bytes:
    return _meta_is(_META_MARK, struct.pack("I", mark))


def opens_a_connection() -> bytes:
    mask = _number(3, 1) + _data(4, bytes([_SYN | _ACK])) + _data(5, b"\0")
    flags = _load(_TCP_HEADER, 13, 1) + _expression("bitwise", _number(1, 1), _number(2, 1), mask)
    return _meta_is(_META_PROTOCOL, bytes([IPPROTO_TCP])) + flags + _equals(bytes([_SYN]))


def goes_to(family: int, prefix: bytes) -> bytes:
    offset = {AF_INET: 16, AF_INET6: 24}[family]
    return _is_family(family) + _load(_IP_HEADER, offset, len(prefix)) + _equals(prefix)


def goes_to_port(port: int) -> bytes:
    return _load(_TCP_HEADER, 2, 2) + _equals(port.to_bytes(2))


def accept() -> bytes:
    return _expression("immediate", _number(1, 0), nested(2, nested(2, _number(1, _ACCEPT))))


def queue(*, as_iptables: bool) -> bytes:
    """A kernel may have only one of the two modules that do this."""
    if as_iptables:
        return _expression("target", _text(1, "NFQUEUE"), _number(2, 0), attribute(3, bytes(8)))
    return _expression("queue", attribute(1, bytes(2)))


def redirect(port: int) -> bytes:
    load = _expression("immediate", _number(1, 1), _data(2, port.to_bytes(2)))
    return load + _expression("redir", _number(1, 1))


def _message(kind: int, flags: int, *parts: bytes, family: int = 0, resource: int = 0) -> bytes:
    return netlink.message(kind, flags, struct.pack(">BBH", family, 0, resource), *parts)


def install(sock: SocketType, filters: Sequence[bytes], translations: Sequence[bytes]) -> None:
    """All or none of two chains for outgoing packets. `filters` see a packet first."""

    def new(kind: int, *parts: bytes) -> bytes:
        flags = netlink.CREATE | netlink.APPEND
        return _message(kind, flags, _text(1, _TABLE), *parts, family=_BOTH_FAMILIES)

    batch = [_message(_BEGIN, 0, resource=_TABLES), new(_NEW_TABLE)]
    for kind, priority, rules in (("filter", -150, filters), ("nat", -100, translations)):
        hook = nested(4, _number(1, _OUTPUT_HOOK), _number(2, priority))
        batch.append(new(_NEW_CHAIN, _text(3, kind), hook, _text(7, kind)))
        batch += (new(_NEW_RULE, _text(2, kind), nested(4, rule)) for rule in rules)
    netlink.perform(sock, *batch, _message(_END, 0, resource=_TABLES))


def listen_to_queue(sock: SocketType) -> None:
    """The kernel drops what does not fit, and TCP sends that again."""
    sock.setsockopt(_SOL_NETLINK, _NO_ENOBUFS, 1)
    bind, copy_start = attribute(1, b"\1\0\0\0"), attribute(2, struct.pack(">IB", 128, 2))
    netlink.perform(sock, _message(_CONFIGURE_QUEUE, 0, bind, copy_start))


def queued(sock: SocketType) -> Iterator[tuple[bytes, bytes]]:
    """The id of each waiting packet, and its start."""
    for kind, body in netlink.waiting(sock):
        if kind == _PACKET:
            found = netlink.attributes(body[4:])
            yield found[1][:4], found.get(10, b"")


def release(sock: SocketType, packet: bytes, mark: int) -> None:
    verdict = attribute(2, _ACCEPT.to_bytes(4) + packet)
    sock.send(_message(_VERDICT, 0, verdict, _number(3, mark)))


def drop(sock: SocketType, packet: bytes) -> None:
    sock.send(_message(_VERDICT, 0, attribute(2, _DROP.to_bytes(4) + packet)))
