"""The first code of a fork server, whether it was executed afresh or forked from the CLI."""

import os
import signal


def run(fd: int) -> None:
    """Serve requests on the socket `fd`. Never returns."""
    try:
        _detach(fd)
        _serve()
    finally:
        os._exit(0)


def _detach(fd: int) -> None:
    """Keep nothing of the caller's: session, descriptors, directory or signal settings."""
    if os.getsid(0) != os.getpid():
        os.setsid()
    os.dup2(fd, 3)
    os.set_inheritable(3, False)
    null = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):
        os.dup2(null, standard)
    os.closerange(4, 2**31 - 1)
    os.chdir("/")
    os.environ.clear()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)


def _serve() -> None:
    from jail.protocol import wire

    requests = wire.adopt(3)
    try:
        from jail.server import server
    except Exception as error:
        hint = "reinstall agent-jail; README.md lists the system packages"
        while (request := wire.receive(requests))[0] is not None:
            with wire.adopt(request[1][0]) as control:
                wire.offer(control, ("error", f"the launcher cannot start: {error}; {hint}"))
            wire.close_all(request[1][1:])
    else:
        server.serve(requests)
