"""A proxy with no jail around it. The test plays both the client and the server."""

import concurrent.futures
import contextlib
import http.client
import socket
import ssl
import struct

import jail
from jail.features.network.owner import credentials
from jail.features.network.owner.authority import Authority
from jail.features.network.owner.callbacks import Callbacks
from jail.features.network.owner.client_connection import ProxyConfig
from jail.features.network.owner.confirmations import Confirmations
from jail.features.network.owner.connector import Connector
from jail.features.network.owner.proxy import Proxy
from jail.features.network.owner.request_gate import RequestGate
from jail.features.network.owner.trust import Trust
from jail.features.network.owner.upstream import Upstreams
from jail.features.network.request_rules import RequestRules
from jail.policy.hosts import Rules
from jail.policy.profile import Credential


class Wire:
    """With `credential`, $TOKEN is for the listener. With `forward`, the door is a bare port."""

    def __init__(self, stack, listener, *, ask=None, credential=False, forward=False):
        listener.settimeout(20)
        self.stack, self.listener, self.denials = stack, listener, []
        port = listener.getsockname()[1]
        self.host = b"127.0.0.1:%d" % port
        door = socket.create_server(("127.0.0.1", 0))
        self.address, self.authority = door.getsockname(), Authority()
        grants = {"ports": (port,)} if forward else {"allow_hosts": (self.host.decode(),)}
        if credential:
            host = self.host.decode() if credential is True else credential
            grants["credentials"] = (Credential(env="TOKEN", hosts=(host,)),)
        self.proxy_authority = Authority()
        self.proxy = Proxy(self._config(jail.Profile(**grants), ask), inside=None)
        stack.callback(self.proxy.close)
        if forward:
            self.proxy.forward_out(door, port)
        else:
            self.proxy.serve_as_proxy(door)

    def _config(self, profile, ask):
        """As `serving.start` makes it for a jail."""
        callbacks = Callbacks(ask, self.denials.append, lambda *_: None, lambda _: False)
        rules, requests = Rules(profile.reachable, profile.deny_hosts), RequestRules(profile, ())
        secrets = [credentials.load(credential) for credential in profile.credentials]
        return ProxyConfig(
            Connector(rules, requests, Upstreams(), callbacks, None, self.address[1]),
            secrets,
            self.proxy_authority.context_for if secrets else None,
            Trust(self.authority.certificate),
            RequestGate(requests, Confirmations(None), callbacks),
            callbacks,
        )

    def dial(self):
        return self.stack.enter_context(socket.create_connection(self.address, 20))

    def accept(self):
        server = self.stack.enter_context(self.listener.accept()[0])
        server.settimeout(20)
        return server

    def tunnel(self):
        (client := self.dial()).sendall(b"CONNECT %s HTTP/1.0\r\n\r\n" % self.host)
        assert b" 200 " in head(client)
        return client, self.accept()

    def request(self, line=b"GET http://%s/ HTTP/1.1", more=b""):
        (client := self.dial()).sendall(
            b"%s\r\nHost: %s\r\n%s\r\n" % (line % self.host, self.host, more)
        )
        return client, self.accept()

    def secure_request(self, line=b"GET / HTTP/1.1", more=b""):
        """A request through TLS that the proxy ends."""
        client, server = self.tunnel()
        serving = self.authority.context_for("127.0.0.1")
        both = self.authority.certificate + self.proxy_authority.certificate
        trust = ssl.create_default_context(cadata=both)
        trust.options &= ~ssl.OP_IGNORE_UNEXPECTED_EOF
        with concurrent.futures.ThreadPoolExecutor() as pool:
            accepted = pool.submit(serving.wrap_socket, server, server_side=True)
            client = trust.wrap_socket(
                client, server_hostname="127.0.0.1", suppress_ragged_eofs=False
            )
        client.sendall(b"%s\r\nHost: %s\r\n%s\r\n" % (line, self.host, more))
        return self.stack.enter_context(client), self.stack.enter_context(accepted.result())


def head(sock):
    data = b""
    while not data.endswith(b"\r\n\r\n") and (byte := sock.recv(1)):
        data += byte
    return data


def rest(sock):
    with sock.makefile("rb") as file:
        return file.read()


def until_end(sock):
    """All that arrives, and whether it ended cleanly."""
    data = bytearray()
    with contextlib.suppress(ConnectionResetError, ssl.SSLError):
        while more := sock.recv(1 << 16):
            data += more
        return bytes(data), True
    return bytes(data), False


def response(sock):
    answer = http.client.HTTPResponse(sock)
    answer.begin()
    return answer


def reset(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


def chunked(*pieces, trailers=b""):
    body = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces)
    return b"%s0\r\n%s\r\n" % (body, trailers)
