"""The first code of a fork server, whether it was executed afresh or forked from the CLI."""

import os

from jail.linux import forks
from jail.linux.descriptors import close_all


def run(fd: int) -> None:
    """Serve requests on the socket `fd`. Never returns."""
    try:
        forks.detach(fd)
        os.environ.clear()
        _serve()
    finally:
        os._exit(0)


def _serve() -> None:
    from jail.protocol.channel import Channel, reply
    from jail.protocol.launcher import LaunchFailed

    requests = Channel.adopt(3)
    try:
        from jail.server import server
    except Exception as error:
        hint = "reinstall agent-jail; README.md lists the system packages"
        while fds := requests.receive()[1]:
            reply(fds[0], LaunchFailed(f"the launcher cannot start: {error}; {hint}"))
            close_all(fds[1:])
    else:
        server.serve(requests)
