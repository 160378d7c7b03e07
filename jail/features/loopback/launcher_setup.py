"""Giving the jail's `lo` its addresses, and opening its name server's socket."""

import contextlib
import socket

from jail.features.loopback import addresses
from jail.launcher.job import LaunchStep
from jail.linux import routes


class LoopbackStep(LaunchStep):
    def open_sockets(self) -> dict[str, socket.socket]:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as kernel:
            for address in addresses.OWN:
                with contextlib.suppress(OSError):  # The host may have no IPv6.
                    routes.add_address(kernel, address)
        name_server = socket.socket(type=socket.SOCK_DGRAM)
        name_server.bind((addresses.NAME_SERVER, 53))
        return {addresses.SOCKET: name_server}
