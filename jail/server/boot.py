"""The first code of a fork server, whether it was executed afresh or forked from the CLI."""

import os
import signal

from jail.linux.descriptors import close_all, close_others


def run(fd: int) -> None:
    """Serve requests on the socket `fd`. Never returns."""
    try:
        detach(fd)
        os.environ.clear()
        _serve()
    finally:
        os._exit(0)


def detach(fd: int) -> None:
    """Keep nothing of the caller's: session, descriptors, directory or signal settings.

    `fd` becomes descriptor 3.
    """
    if os.getsid(0) != os.getpid():
        os.setsid()
    os.dup2(fd, 3)
    os.set_inheritable(3, False)
    null = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):
        os.dup2(null, standard)
    close_others([3])
    os.chdir("/")
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)


def _serve() -> None:
    from jail.protocol.channel import Channel
    from jail.protocol.launcher import LaunchFailed

    requests = Channel.adopt(3)
    try:
        from jail.server import server
    except Exception as error:
        hint = "reinstall agent-jail; README.md lists the system packages"
        while fds := requests.receive()[1]:
            with Channel.adopt(fds[0]) as control:
                control.offer(LaunchFailed(f"the launcher cannot start: {error}; {hint}"))
            close_all(fds[1:])
    else:
        server.serve(requests)
