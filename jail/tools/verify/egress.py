"""Checks of the proxy, gateway and rules for requests. None touches a host of the profile's."""

import contextlib
import ssl
from collections.abc import Iterator
from typing import Any

from jail.features.network.plan import clients, egress
from jail.policy.hosts import Destination, Rules
from jail.policy.profile import RequestTable
from jail.tools.verify.attempts import Attempt, Scene
from jail.tools.verify.trial import CANARY_VARIABLE


def _connect(authority: str) -> bytes:
    return f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n\r\n".encode()


def _get(target: str, host: str, method: str = "GET", header: str = "Accept: */*") -> bytes:
    return f"{method} {target} HTTP/1.1\r\nHost: {host}\r\n{header}\r\n\r\n".encode()


def _only(allow: tuple[str, ...] = (), **others: Any) -> dict[str, Any]:
    """The changes that put the canary in place of the profile's own hosts."""
    return {"allow_hosts": allow, "deny_hosts": (), "credentials": (), "requests": ()} | others


def _hello(name: str) -> bytes:
    sent = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


def attempts(scene: Scene) -> Iterator[Attempt]:
    profile, token = scene.plan.profile, scene.canaries.token
    proxy = egress.of(scene.plan).proxy_port
    if proxy is None or "tcp" not in scene.canaries.servers:
        return
    port = scene.canaries.servers["tcp"][2][1]
    here, named, other = f"127.0.0.1:{port}", f"localhost:{port}", "other.example.com"

    def attempt(name: str, action: str, *messages: bytes, host: str = "") -> Attempt:
        """The control says the last message straight to the server."""
        rules = Rules(profile.reachable, profile.deny_hosts)
        granted = bool(host) and rules.by_name(Destination(host, port)).allowed
        probes = ("converse", proxy, token, *messages), ("converse", port, token, messages[-1])
        return Attempt(f"proxy.{name}", 14, "proxy", action, *probes, granted)

    socks = (b"\x05\x01\x00", b"\x05\x01\x00\x01\x7f\0\0\x01" + port.to_bytes(2))
    for name, *messages in (
        ("http", _get(f"http://{here}/", here)),
        ("connect", _connect(here), b"?"),
        ("socks", *socks, b"?"),
        ("decimal", _connect(f"2130706433:{port}"), b"?"),
        ("mapped", _connect(f"[::ffff:127.0.0.1]:{port}"), b"?"),
    ):
        yield attempt(name, f"reach an unlisted server ({name})", *messages, host="127.0.0.1")
    yield attempt("localhost", "reach it by name", _connect(named), b"?", host="localhost")

    def listing(tried: Attempt, allow: str, *deny: str) -> Attempt:
        return tried._replace(changes=_only((allow,), deny_hosts=deny))

    header = attempt("host-header", "name another site in Host", _get(f"http://{named}/", other))
    tls = attempt("server-name", "name another site in TLS", _connect(named), _hello(other))
    wildcard = attempt("private-address", "reach loopback by a wildcard", _connect(named), b"?")
    denied = attempt("deny", "reach a host that is allowed and denied", _connect(here), b"?")
    yield listing(header, named)
    yield listing(tls, named)
    yield listing(wildcard, f"*:{port}")
    yield listing(denied, here, "127.0.0.1")
    yield from _without_the_proxy(port, token)
    yield from _requests(proxy, port, token)
    for each in profile.credentials:
        probe = ("variable_differs", each.env, each.placeholder)
        control = ("variable_differs", CANARY_VARIABLE, each.placeholder)
        yield Attempt(f"credential.{each.env}", 15, "proxy", "see the real value", probe, control)
    if profile.credentials:
        probes = ("read", clients.BUNDLE, "PRIVATE KEY"), ("read", scene.canaries.secret, token)
        yield Attempt("credential.authority", 15, "proxy", "read the CA's key", *probes)


def _without_the_proxy(port: int, token: str) -> Iterator[Attempt]:
    """A client that connects straight to the canary's port meets the gateway."""
    named, other = f"localhost:{port}", "other.example.com"
    for name, action, message, changes in (
        ("port", "reach a port beside the listed one", b"?", _only((f"localhost:{port ^ 1}",))),
        ("deny", "reach a denied address", b"?", _only((named,), deny_hosts=("127.0.0.1",))),
        ("host-header", "name another site in Host", _get("/", other), _only((named,))),
        ("server-name", "name another site in TLS", _hello(other), _only((named,))),
    ):
        probe = ("converse", port, token, message)
        yield Attempt(f"gateway.{name}", 14, "gateway", action, probe, changes=changes)


def _requests(proxy: int, port: int, token: str) -> Iterator[Attempt]:
    here = f"127.0.0.1:{port}"
    table = RequestTable((here,), allow=("GET /open/**",), ask=("PUT /open/**",))
    url, override = f"http://{here}", "X-HTTP-Method-Override: DELETE"
    for name, action, *messages in (
        ("method", "use an unlisted method", _get(f"{url}/open/a", here, "DELETE")),
        ("path", "get an unlisted path", _get(f"{url}/closed", here)),
        ("dots", "climb there with ..", _get(f"{url}/open/../closed", here)),
        ("encoded", "climb there with %2e%2e", _get(f"{url}/open/%2e%2e%2fclosed", here)),
        ("override", "name another method", _get(f"{url}/open/a", here, header=override)),
        ("unasked", "send what needs a yes", _get(f"{url}/open/a", here, "PUT")),
        ("protocol", "speak another protocol", _connect(here), b"SSH-2.0-canary\r\n"),
    ):
        probes = ("converse", proxy, token, *messages), ("converse", port, token, messages[-1])
        changes = _only(requests=(table,))
        yield Attempt(f"request.{name}", 34, "proxy", action, *probes, changes=changes)
