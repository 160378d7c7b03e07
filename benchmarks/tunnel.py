"""A gigabyte through the gateway and the proxy, and the cost of a new connection."""

import resource
import socket
import subprocess
import threading
from collections.abc import Callable

from timing import interleaved, report

import jail

# Arguments: the server's port, a byte that says what it is to send, and how many connections.
CLIENT = """
import os, socket, sys
(port, wanted, times), proxy = sys.argv[1:], os.environ.get("http_proxy")
first_hop, buffer = int(proxy.rpartition(":")[2] if proxy else port), bytearray(1 << 20)
for _ in range(int(times)):
    with socket.create_connection(("127.0.0.1", first_hop)) as connection:
        if proxy:
            connection.send(f"CONNECT 127.0.0.1:{port} HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n".encode())
            connection.recv(99)
        connection.send(bytes([int(wanted)]))
        total = 0
        while count := connection.recv_into(buffer):
            total += count
        assert total == (1 if int(wanted) else 1 << 30)
"""


def _serve(listener: socket.socket) -> None:
    block = bytes(1 << 20)
    while True:
        with listener.accept()[0] as connection:
            for piece in [block] * 1024 if connection.recv(1) == b"\0" else [b"!"]:
                connection.sendall(piece)


def measure() -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=_serve, args=[listener], daemon=True).start()
    port = listener.getsockname()[1]
    client = ["/usr/bin/python3", "-ISc", CLIENT, str(port)]
    with jail.Jail("dev", allow_host=[f"127.0.0.1:{port}"]) as j:

        def jailed(*arguments: str, **env: str) -> Callable[[], object]:
            return lambda: j.run([*client, *arguments], env=env, check=True)

        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        works = {
            "direct": lambda: subprocess.run([*client, "0", "1"], env={}, check=True),
            "jail's gateway": jailed("0", "1", http_proxy=""),
            "jail's proxy": jailed("0", "1"),
        }
        report("1 GB over loopback", interleaved(works, 7), 1.2)
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        print(f"  the caller's peak memory grew by {grown / 1024:.1f} MB")
        works = {
            "the proxy": jailed("1", "500"),
            "jail's gateway": jailed("1", "500", http_proxy=""),
        }
        report("500 new connections", interleaved(works, 7), 1.0)
