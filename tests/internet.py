"""A made-up internet for jails that this process opens. Every address in it is this loopback."""

import contextlib
import socket

from servers import Handler, serving

from jail.features.network.owner import connector, streams
from jail.features.network.owner.authority import Authority

PUBLIC = "1.2.3.4"  # Nothing ever connects there.
NO_PROXY = "unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY no_proxy NO_PROXY; "


class Internet:
    def __init__(self, site, tmp_path, monkeypatch, stack):
        self._site, self._stack, self._authority = site, stack, Authority()
        self.looked_up, self.dialled, self.addresses = [], [], {}
        (tmp_path / "host-ca.pem").write_text(self._authority.certificate)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "host-ca.pem"))
        resolve, connect = connector.resolve, streams.connect

        def fake_resolve(destination):
            if destination.is_loopback or not destination.host.endswith(".test"):
                assert destination.is_loopback or connector.address_of(destination.host)
                return resolve(destination)
            self.looked_up.append(destination.host)
            return [self.addresses.get(destination.host, PUBLIC)]

        async def only_loopback(sock, address, port, activity):
            self.dialled.append(address)
            if address not in ("127.0.0.1", "::1"):
                sock.close()
                sock, address = socket.socket(), "127.0.0.1"
            return await connect(sock, address, port, activity)

        monkeypatch.setattr(connector, "resolve", fake_resolve)
        monkeypatch.setattr(streams, "connect", only_loopback)

    def serve(self, name="site.test", tls=False, handler=Handler):
        context = self._authority.context_for(name) if tls else None
        server = self._stack.enter_context(serving(self._site, context, handler))
        server.host = f"{name}:{server.port}"
        server.url = f"{'https' if tls else 'http'}://{server.host}"
        return server


@contextlib.contextmanager
def made_up(site, tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:
        yield Internet(site, tmp_path, monkeypatch, stack)
