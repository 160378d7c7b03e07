"""The life of a named jail's owner: a process that holds one jail and serves its clients."""

import contextlib
import os
import signal
import socket
from collections.abc import Callable

from jail.client.driver import Cancellation
from jail.errors import AlreadyRunningError, SetupError, host_failures
from jail.features.named import grants
from jail.features.named.client import connecting
from jail.features.named.owner.clients import Clients
from jail.features.named.owner.keeper import Keeper
from jail.features.named.storage import names
from jail.features.named.storage.claim import Claim
from jail.linux.descriptors import closing
from jail.owner import forkserver, plans
from jail.owner.owner import Owner
from jail.plan import programs, secrets
from jail.policy.options import Request


def serve(asked: Request, idle: float | None, on_ready: Callable[[str, list[str]], None]) -> bool:
    """Open the jail, and return when it has ended. Returns False if it ended by itself."""
    name, stop = names.checked(asked.hooks.name), Cancellation()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, lambda *_: stop.cancel())
    clients = Clients()
    hooks = asked.hooks._replace(
        say=clients.alert, ask=clients.ask, confirm=clients.confirm, has_person=clients.has_person
    )
    with contextlib.ExitStack() as parts:
        with host_failures(f"start the jail {name}"):
            claim = _claim(name)
            parts.callback(claim.release)
            parts.callback(forkserver.stop, 5)
            parts.callback(clients.finish)  # Once the jail has gone, they hear how commands ended.
            owner = parts.enter_context(Owner(asked._replace(hooks=hooks)))
            clients.take_charge(owner, Keeper(owner, owner.running_commands), grants.summary(asked))
            claim.write_id(owner.id)
            listener = parts.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            _listen(listener, name)
        owner.log.write("jail", "low", "started", name)
        on_ready(owner.id, owner.reporter.take_warnings())
        try:
            ending = clients.serve(owner.log, owner.launcher.fileno(), listener, stop, idle)
        except Exception as error:  # A detached owner has no stderr.
            owner.log.write("jail", "low", "died", name, rule=f"its owner failed: {error!r}")
            raise
        why = {"rule": owner.launcher.why_ended().cause} if ending == "died" else {}
        with contextlib.suppress(SetupError):
            owner.log.write("jail", "low", ending, name, **why)
    return ending != "died"


def _claim(name: str) -> Claim:
    secrets.refuse_planted_state(programs.outside_a_plan())
    plans.make_state_dir()
    while True:  # If the name's holder fails to start, or is ending, we get the name after all.
        with contextlib.suppress(BlockingIOError):
            return Claim(name)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
            if connecting.reach_owner(probe, name):
                raise AlreadyRunningError(
                    f"a jail named {name} is already running; use it with "
                    f"`jail exec {name} -- COMMAND`, or end it with `jail stop {name}`"
                )


def _listen(listener: socket.socket, name: str) -> None:
    with closing(os.open(names.directory(), os.O_PATH | os.O_DIRECTORY)) as directory:
        listener.bind(path := names.socket_path(directory, name))
        os.chmod(path, 0o600)
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
