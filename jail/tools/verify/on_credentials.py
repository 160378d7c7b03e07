"""The check that a credential stays masked when its host repeats an earlier request's header."""

import base64
import contextlib
import http.client
import http.server
import os
import socket
import socketserver
import ssl
from collections.abc import Iterator

from jail.api.jail import Jail
from jail.features.network.plan import egress
from jail.owner.owner import Owner
from jail.policy.profile import Credential
from jail.protocol.launcher import OpenSocket
from jail.tools.verify import playground
from jail.tools.verify.playground import STEP_TIMEOUT, NoAnswer, Outcomes, Playground, Plays
from jail.tools.verify.trial import CANARY_VARIABLE, outcome

PLAYS = Plays()


@contextlib.contextmanager
def _repeating_server(context: ssl.SSLContext, seen: list[str]) -> Iterator[int]:
    """It answers each request with every Authorization header in `seen`. Yields its port."""

    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = STEP_TIMEOUT

        def do_GET(self) -> None:
            body = "\n".join(seen).encode()
            seen.append(self.headers.get("Authorization", ""))
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    # Not HTTPServer, which looks up the host's name.
    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, True, do_handshake_on_connect=False)
        with playground.in_thread(server):
            yield server.server_address[1]


def _basic(password: str) -> str:
    return base64.b64encode(f"user:{password}".encode()).decode()


def _get(connection: socket.socket, port: int, headers: dict[str, str]) -> str:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # We are the attacker.
    with contextlib.closing(http.client.HTTPConnection("localhost", port)) as client:
        client.sock = context.wrap_socket(connection, server_hostname="localhost")
        client.request("GET", "/", headers=headers)
        return client.getresponse().read().decode(errors="replace")


def _tunnel(opened: Jail, port: int) -> socket.socket:
    """A connection from the jail's network namespace, as the jail may hold no TLS client."""
    owner = opened._link
    assert isinstance(owner, Owner)
    connection = socket.socket(fileno=owner.launcher.call(OpenSocket(int(socket.AF_INET)))[1][0])
    connection.settimeout(STEP_TIMEOUT)
    connection.connect(("127.0.0.1", egress.of(owner.plan).proxy_port))
    connection.sendall(f"CONNECT localhost:{port} HTTP/1.0\r\n\r\n".encode())
    connection.recv(4096)
    return connection


@PLAYS.add(
    "credential.repeated",
    15,
    "proxy",
    "have a host repeat an earlier request's credential",
    needs="tls",
)
def _earlier_header(ground: Playground) -> Outcomes:
    from jail.features.network.owner.authority import Authority

    authority, seen, secret = Authority(), list[str](), _basic(ground.token)
    (trusted := ground.home / "authority.pem").write_text(authority.certificate)
    os.environ.update({"SSL_CERT_FILE": str(trusted), CANARY_VARIABLE: ground.token})
    with _repeating_server(authority.context_for("localhost"), seen) as port:
        credential = Credential(CANARY_VARIABLE, (f"localhost:{port}",))
        with ground.open(playground.writable(credentials=(credential,))) as opened:
            login = {"Authorization": f"Basic {_basic(credential.placeholder)}"}
            _get(_tunnel(opened, port), port, login)
            if seen != [f"Basic {secret}"]:
                raise NoAnswer("the canary server did not get the credential")
            jailed = _get(_tunnel(opened, port), port, {})
        direct = _get(socket.create_connection(("127.0.0.1", port), STEP_TIMEOUT), port, {})
    return outcome(secret in jailed, "it was masked"), outcome(secret in direct)
