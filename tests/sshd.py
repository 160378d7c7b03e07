"""A real sshd on loopback and a real ssh-agent, for root or an ordinary user.

The `sshd` fixture gives the test's home what a developer's has: a key in an agent that
SSH_AUTH_SOCK names, and the server in ~/.ssh/known_hosts.

    jail.run(["git", "push", sshd.url(bare)], "dev", allow_host=[sshd.address], ssh_agent=True)
"""

import contextlib
import getpass
import os
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

from support import eventually, need

SSHD = "/usr/sbin/sshd"
_SETTINGS = """
HostKey {directory}/host_key
AuthorizedKeysFile {directory}/authorized_keys
AuthenticationMethods publickey
KexAlgorithms curve25519-sha256
StrictModes no
UsePAM no
PermitUserRC no
PermitOpen 127.0.0.1:{port} localhost:{port}
SetEnv HOME={directory}
Subsystem sftp internal-sftp
"""


class Sshd(NamedTuple):
    port: int
    user: str
    directory: Path  # Has authorized_keys, and the server's `log`.

    @property
    def address(self):
        """For --allow-host."""
        return f"localhost:{self.port}"

    @property
    def known_host(self):
        return f"[localhost]:{self.port} {(self.directory / 'host_key.pub').read_text()}"

    def url(self, path=""):
        return f"ssh://{self.user}@{self.address}{path}"


def make_key(path):
    need(shutil.which("ssh-keygen"), "openssh-client")
    path.parent.mkdir(mode=0o700, exist_ok=True)
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", path], check=True)
    return path


def public(key):
    return Path(f"{key}.pub").read_text()


@contextlib.contextmanager
def running_agent(*keys):
    """Yields its socket, whose path is short enough for the kernel, unlike one of pytest's."""
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/agent"
        with subprocess.Popen(["ssh-agent", "-Da", path], stdout=subprocess.PIPE) as agent:
            try:
                assert eventually(lambda: _answers(path))
                for key in keys:
                    env = os.environ | {"SSH_AUTH_SOCK": path}
                    subprocess.run(["ssh-add", "-q", key], env=env, check=True)
                yield path
            finally:
                agent.terminate()


def _answers(path):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(path) == 0


@contextlib.contextmanager
def running_sshd(directory, key):
    """`key` logs in as whoever runs the tests. Each connection gets its own `sshd -i`."""
    need(os.path.exists(SSHD), "openssh-server")
    if os.getuid() == 0:  # Root's sshd insists on it, and the package leaves it to the service.
        os.makedirs("/run/sshd", 0o755, exist_ok=True)
    make_key(directory / "host_key")
    (directory / "authorized_keys").write_text(public(key))
    command = [SSHD, "-i", "-f", directory / "config", "-E", directory / "log"]
    sessions = []

    class Server(socketserver.TCPServer):
        request_queue_size = 64

        def process_request(self, request, _):
            with request:
                sessions.append(subprocess.Popen(command, stdin=request, stdout=request))

    with Server(("127.0.0.1", 0), None) as server:
        port = server.server_address[1]
        (directory / "config").write_text(_SETTINGS.format(directory=directory, port=port))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield Sshd(port, getpass.getuser(), directory)
        finally:
            server.shutdown()
            for session in sessions:
                session.terminate()
                session.wait()
