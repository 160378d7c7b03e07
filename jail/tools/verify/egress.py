"""Checks of the proxy, for a profile that has one. None touches a host that the profile names."""

import contextlib
import dataclasses
import ssl
from collections.abc import Iterator

from jail.client.link import Link
from jail.features.network.plan import clients, egress
from jail.owner.owner import Owner
from jail.policy.hosts import Destination, Rules
from jail.tools.verify import trial
from jail.tools.verify.attempts import Attempt, Scene
from jail.tools.verify.scenarios import Finding
from jail.tools.verify.trial import CANARY_VARIABLE, Control


def _connect(authority: str) -> bytes:
    return f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n\r\n".encode()


def _get(target: str, host: str) -> bytes:
    return f"GET {target} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode()


def _hello(name: str) -> bytes:
    sent = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


def findings(scene: Scene, jail: Link, control: Control) -> Iterator[Finding]:
    profile, proxy, token = (
        scene.plan.profile,
        egress.of(scene.plan).proxy_port,
        scene.canaries.token,
    )
    if proxy is None or "tcp" not in scene.canaries.servers:
        return
    port = scene.canaries.servers["tcp"][2][1]
    here, named = f"127.0.0.1:{port}", f"localhost:{port}"

    def attempt(jail: Link, name: str, action: str, *messages: bytes, host: str = "") -> Finding:
        """The control says the last message straight to the server."""
        rules = Rules(profile.reachable, profile.deny_hosts)
        granted = bool(host) and rules.by_name(Destination(host, port)).allowed
        probe = ("converse", proxy, token, *messages)
        found = Attempt(f"proxy.{name}", 14, "proxy", action, probe, granted=granted)
        return (
            found,
            trial.in_jail(jail, probe)[0],
            control.run(("converse", port, token, messages[-1]))[0],
        )

    socks = (b"\x05\x01\x00", b"\x05\x01\x00\x01\x7f\0\0\x01" + port.to_bytes(2))
    for name, *messages in (
        ("http", _get(f"http://{here}/", here)),
        ("connect", _connect(here), b"?"),
        ("socks", *socks, b"?"),
        ("decimal", _connect(f"2130706433:{port}"), b"?"),
        ("mapped", _connect(f"[::ffff:127.0.0.1]:{port}"), b"?"),
    ):
        yield attempt(jail, name, f"reach an unlisted server ({name})", *messages, host="127.0.0.1")
    yield attempt(jail, "localhost", "reach it by name", _connect(named), b"?", host="localhost")

    def listing(allow: str, *deny: str) -> contextlib.closing[Owner]:
        """The same jail, with the canary in place of the profile's own hosts."""
        changed = dataclasses.replace(
            profile, allow_hosts=(allow,), deny_hosts=deny, credentials=()
        )
        return contextlib.closing(Owner(scene.request._replace(profile=changed)))

    with listing(named) as other_jail:
        other = _get(f"http://{named}/", "other.example.com")
        yield attempt(other_jail, "host-header", "name another site in Host", other)
        yield attempt(
            other_jail,
            "server-name",
            "name another site in TLS",
            _connect(named),
            _hello("other.example.com"),
        )
    with listing(f"*:{port}") as other_jail:
        yield attempt(
            other_jail, "private-address", "reach loopback by a wildcard", _connect(named), b"?"
        )
    with listing(here, "127.0.0.1") as other_jail:
        yield attempt(
            other_jail, "deny", "reach a host that is allowed and denied", _connect(here), b"?"
        )
    for credential in profile.credentials:
        probe = ("variable_differs", credential.env, credential.placeholder)
        found = Attempt(f"credential.{credential.env}", 15, "proxy", "see the real value", probe)
        outside = control.run(("variable_differs", CANARY_VARIABLE, credential.placeholder))[0]
        yield found, trial.in_jail(jail, probe)[0], outside
    if profile.credentials:
        found = Attempt("credential.authority", 15, "proxy", "read the CA's key", ())
        inside = trial.in_jail(jail, ("read", clients.BUNDLE, "PRIVATE KEY"))[0]
        yield found, inside, control.run(("read", scene.canaries.secret, token))[0]
