"""A gigabyte through the proxy's tunnel, beside the same over plain loopback."""

import resource
import socket
import subprocess
import threading

from timing import interleaved, report

import jail

CLIENT = """
import os, socket, sys
port, proxy = sys.argv[1], os.environ.get("http_proxy")
first_hop = int(proxy.rpartition(":")[2] if proxy else port)
connection = socket.create_connection(("127.0.0.1", first_hop))
if proxy:
    connection.send(f"CONNECT 127.0.0.1:{port} HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n".encode())
    connection.recv(99)
connection.send(b"\\0")
buffer, total = bytearray(1 << 20), 0
while count := connection.recv_into(buffer):
    total += count
assert total == 1 << 30
"""


def _serve(listener: socket.socket) -> None:
    block = bytes(1 << 20)
    while True:
        with listener.accept()[0] as connection:
            connection.recv(1)
            for _ in range(1024):
                connection.sendall(block)


def measure() -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=_serve, args=[listener], daemon=True).start()
    port = listener.getsockname()[1]
    command = ["/usr/bin/python3", "-ISc", CLIENT, str(port)]
    with jail.Jail("dev", allow_host=[f"127.0.0.1:{port}"]) as j:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        works = {
            "direct": lambda: subprocess.run(command, env={}, check=True),
            "jail's tunnel": lambda: j.run(command, check=True),
        }
        report("1 GB over loopback", interleaved(works, 7), 2.0)
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(f"  the caller's peak memory grew by {grown / 1024:.1f} MB")
