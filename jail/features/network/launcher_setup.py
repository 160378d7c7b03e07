"""The sockets of the jail's network namespace on which its owner will answer."""

import contextlib
import socket

from jail.launcher.job import LaunchStep
from jail.linux import listeners, netfilter

_NETLINK = {"routes": 0, "listeners": listeners.PROTOCOL, "netfilter": netfilter.PROTOCOL}


class NetworkStep(LaunchStep):
    def open_sockets(self) -> dict[str, socket.socket]:
        spec = self.job.spec
        sockets = {
            str(port): socket.create_server(("127.0.0.1", port), backlog=1024)
            for port in spec.listen
        }
        if spec.agent_socket:
            sockets["agent"] = socket.create_server(spec.agent_socket, family=socket.AF_UNIX)
        if spec.has_gateway:  # The kernel takes orders only on a socket made with these rights.
            with contextlib.suppress(OSError):
                for name, protocol in _NETLINK.items():
                    sockets[name] = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
        return sockets
