"""Network destinations, and which rule decides one. Pure: nothing here opens a socket."""

import ipaddress
import re
import socket
from collections.abc import Iterable
from typing import NamedTuple

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_LABEL = re.compile(r"[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_AUTHORITY = re.compile(r"(\[[^\]]*\]|[^:\[\]]*)(?::([0-9]{1,5}|\*))?")
_WEB_PORTS = (80, 443)
ANY_PORT = 0
_NOT_LISTED = "not in the network allowlist (network.allow)"

_METADATA = ("169.254.169.254", "168.63.129.16", "100.100.100.200", "192.0.0.192", "fd00:ec2::254")
# IPv6 ranges whose last 32 bits are an IPv4 address: NAT64, IPv4-compatible and translated.
_CARRY_IPV4 = ("64:ff9b::/96", "::/96", "::ffff:0:0:0/96")
_ALSO_PRIVATE = ("192.0.0.0/24", "64:ff9b:1::/48", "2001::/32", "fec0::/10")


def normalise(host: str) -> str:
    """The one spelling of a name or address that is decided on, resolved and connected to."""
    if len(host) > 255 or "%" in host:
        raise ValueError(f"{host[:80]!r} is not a host name")
    if ":" in host:
        six = ipaddress.IPv6Address(host.removeprefix("[").removesuffix("]"))
        return str(six.ipv4_mapped or six)
    try:
        name = host.encode("idna").decode().lower().removesuffix(".")
        labels = name.split(".")
        if all(map(_NUMBER.fullmatch, labels)):  # Such as 2130706433, 0x7f.1 or 0177.0.0.1.
            return socket.inet_ntoa(socket.inet_aton(name))
    except (UnicodeError, OSError):
        labels = [""]
    if not all(map(_LABEL.fullmatch, labels)) or _NUMBER.fullmatch(labels[-1]) or len(name) > 253:
        raise ValueError(f"{host!r} is not a host name")
    return name


def address_of(host: str) -> Address | None:
    return ipaddress.ip_address(host) if ":" in host or host.replace(".", "").isdigit() else None


def is_own_name(host: str) -> bool:
    """Whether, in a jail, this name means the jail itself."""
    return host in ("localhost", "jail") or host.endswith(".localhost")


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _split(text: str) -> tuple[str, int | None]:
    match = _AUTHORITY.fullmatch(text)
    if match is None:  # An IPv6 address without brackets, or nonsense for `normalise` to refuse.
        return text, None
    if match[2] not in (None, "*") and not 0 < int(match[2]) < 65536:
        raise ValueError(f"{match[2]} is not a port")
    if match[2] is None:
        return match[1], None
    return match[1], ANY_PORT if match[2] == "*" else int(match[2])


class Destination(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, authority: str, default_port: int | None = None) -> "Destination":
        host, port = _split(authority)
        if not (port := default_port if port is None else port):
            raise ValueError(f"{authority[:80]!r} has no port")
        return cls(normalise(host), port)

    @property
    def is_loopback(self) -> bool:
        address = address_of(self.host)
        return (
            (address.is_loopback or address.is_unspecified) if address else is_own_name(self.host)
        )

    def is_same_server(self, other: "Destination") -> bool:
        """The loopback has many names."""
        return self == other or (self.port == other.port and self.is_loopback and other.is_loopback)

    def __str__(self) -> str:
        return f"{_bracketed(self.host)}:{self.port}"


class Pattern(NamedTuple):
    host: str  # A host, `*.suffix`, or `*`.
    port: int | None

    @classmethod
    def parse(cls, text: str) -> "Pattern":
        if "/" in text:
            raise ValueError(
                f"{text[:80]!r} is not HOST or HOST:PORT; leave out any scheme or path"
            )
        host, port = _split(text.strip())
        if host.startswith("*."):
            if address_of(suffix := normalise(host[2:])):
                raise ValueError(f"{text!r}: a wildcard goes before a name, not an address")
            return cls(f"*.{suffix}", port)
        return cls(host if host == "*" else normalise(host), port)

    def matches(self, destination: Destination, *, denying: bool = False) -> bool:
        """With no port, an allowance is for ports 80 and 443, and a denial for all."""
        if self.port is None:
            port = denying or destination.port in _WEB_PORTS
        else:
            port = self.port in (ANY_PORT, destination.port)
        return port and self.matches_host(destination.host)

    def matches_host(self, host: str) -> bool:
        return host.endswith(self.host[1:]) if self.host.startswith("*") else host == self.host

    @property
    def is_a_name(self) -> bool:
        """Whether it matches no address."""
        return self.host != "*" and not address_of(self.host)

    @property
    def ports(self) -> tuple[int, ...]:
        """Those that it allows."""
        return _WEB_PORTS if self.port is None else (self.port,)

    def __str__(self) -> str:
        port = "" if self.port is None else f":{self.port or '*'}"
        return _bracketed(self.host) + port


def _innermost(address: Address) -> Address:
    """The IPv4 address that an IPv6 one leads to, or else the address itself."""
    if isinstance(address, ipaddress.IPv6Address) and int(address) > 1:
        carries = any(address in ipaddress.IPv6Network(net) for net in _CARRY_IPV4)
        inner = ipaddress.IPv4Address(address.packed[-4:]) if carries else None
        return address.ipv4_mapped or address.sixtofour or inner or address
    return address


def classify(address: Address) -> str | None:
    """What keeps an address from being an ordinary one on the internet, if anything."""
    address = _innermost(address)
    if str(address) in _METADATA:
        return "metadata"
    if address.is_loopback or address.is_unspecified:
        return "loopback"
    if address.is_link_local:
        return "link-local"
    special = any(address in ipaddress.ip_network(net) for net in _ALSO_PRIVATE)
    ordinary = address.is_global and not (special or address.is_multicast or address.is_reserved)
    return None if ordinary else "private"


class Decision(NamedTuple):
    allowed: bool
    rule: str
    hint: str = ""
    askable: bool = False  # No rule matched, so the user may be asked.
    fix: tuple[str, ...] = ()  # The options that carry out `hint`, unless it is a warning.


def _not_listed(rule: str, destination: Destination, *, askable: bool = False) -> Decision:
    hint, address = f"allow it with --allow-host {destination}", address_of(destination.host)
    if address and classify(address) in ("metadata", "link-local"):
        risk = "a cloud's credentials can be had at such an address"
        return Decision(False, rule, f"warning: {risk}. If you accept that, {hint}", askable)
    return Decision(False, rule, hint, askable, ("--allow-host", str(destination)))


class Rules:
    def __init__(self, allow: Iterable[str], deny: Iterable[str]) -> None:
        self.allow = [Pattern.parse(text) for text in allow]
        self.deny = [Pattern.parse(text) for text in deny]

    def _denial(self, destination: Destination) -> Decision | None:
        found = next((p for p in self.deny if p.matches(destination, denying=True)), None)
        if found is None:
            return None
        return Decision(False, f"network.deny has {found}", "remove it from that list")

    def by_name(self, destination: Destination) -> Decision:
        """The first decision. Only a name that passes it is ever looked up."""
        if denial := self._denial(destination):
            return denial
        if found := next((p for p in self.allow if p.matches(destination)), None):
            return Decision(True, f"network.allow has {found}")
        return _not_listed(_NOT_LISTED, destination, askable=True)

    def names_loopback(self, destination: Destination) -> bool:
        """Whether it means the host's loopback. `*` names nothing there."""
        return any(p.host != "*" and p.matches(destination) for p in self.allow)

    def of_lookup(self, name: str) -> Decision:
        """Whether a name may be reached on some port, which a lookup does not tell."""
        for pattern in self.deny:
            if not pattern.port and pattern.matches_host(name):
                return Decision(False, f"network.deny has {pattern}", "remove it from that list")
        if found := next((p for p in self.allow if p.matches_host(name)), None):
            return Decision(True, f"network.allow has {found}")
        hint = f"allow it with --allow-host {name}, or {name}:PORT for a port other than 80 and 443"
        return Decision(False, _NOT_LISTED, hint, True, ("--allow-host", name))

    def by_address(self, destination: Destination, resolved: str) -> Decision:
        """The second decision, on each address that the name turned out to have."""
        literal = Destination(normalise(resolved.partition("%")[0]), destination.port)
        address = ipaddress.ip_address(literal.host)
        carried = Destination(str(_innermost(address)), destination.port)
        if denial := self._denial(literal) or self._denial(carried):
            return denial
        kind = classify(address)
        names = [literal]
        if destination.host == "localhost" and kind == "loopback":
            names.append(destination)
        listed = any(p.host == n.host and p.matches(n) for p in self.allow for n in names)
        if kind is None or listed:
            return Decision(True, "its address is public, or listed")
        rule = f"it resolves to {literal.host}, a {kind} address that is not itself listed"
        return _not_listed(rule, literal)
