"""Loopback servers that tests start for themselves."""

import contextlib
import functools
import gzip
import http.server
import select
import socket
import threading
import urllib.parse


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves a directory, plus /echo, /gzip, /redirect?URL and /upgrade. Also acts as a proxy."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.server.seen.append((self.command, self.path, dict(self.headers)))
        if self.path.startswith("http://"):
            self.reply(200, b"from the upstream proxy")
        elif self.path == "/echo":
            self.reply(
                200, str(self.headers).encode(), X_Echo=self.headers.get("Authorization", "")
            )
        elif self.path == "/gzip":
            self.reply(200, gzip.compress(str(self.headers).encode()), Content_Encoding="gzip")
        elif self.path.startswith("/redirect?"):
            self.reply(302, Location=urllib.parse.unquote(self.path.partition("?")[2]))
        elif self.path == "/upgrade":
            self.wfile.write(b"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: shout\r\n\r\n")
            self.wfile.write(self.rfile.readline().upper())
            self.close_connection = True
        else:
            super().do_GET()

    def do_POST(self):
        self.reply(200, self.rfile.read(int(self.headers["Content-Length"])))

    def do_CONNECT(self):
        self.server.seen.append((self.command, self.path, dict(self.headers)))
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
                other[ready].sendall(data)
        self.close_connection = True


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, directory, context=None, handler=Handler):
        super().__init__(("127.0.0.1", 0), functools.partial(handler, directory=directory))
        if context:
            self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.seen, self.port = [], self.server_port
        self.host = f"{'localhost' if context else '127.0.0.1'}:{self.port}"
        self.url = f"{'https' if context else 'http'}://{self.host}"

    def handle_error(self, *_):
        pass


@contextlib.contextmanager
def serving(directory, context=None, handler=Handler):
    with Server(directory, context, handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
