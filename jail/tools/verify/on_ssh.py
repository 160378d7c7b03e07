"""The checks that a jail cannot misuse an ssh agent. The agent is a canary, never the user's."""

import contextlib
import os
import socket
import socketserver
import tempfile
from collections.abc import Iterator

from jail.features.network.plan.ssh import AGENT_SOCKET
from jail.tools.verify import playground, trial
from jail.tools.verify.playground import STEP_TIMEOUT, NoAnswer, Outcomes, Playground, Plays
from jail.tools.verify.trial import outcome

_LIST, _REMOVE_ALL, _SUCCESS = b"\0\0\0\x01\x0b", b"\0\0\0\x01\x13", b"\0\0\0\x01\x06"
_SIGN = b"\0\0\0\x0d\x0d" + bytes(12)  # No key, no data and no flags.
PLAYS = Plays()


@contextlib.contextmanager
def _canary_agent(seen: list[bytes]) -> Iterator[str]:
    """It notes each connection's first request, and agrees to it. Yields its socket."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            self.request.settimeout(STEP_TIMEOUT)
            if request := self.request.recv(64):
                seen.append(request)
                self.request.sendall(_SUCCESS)

    with (
        tempfile.TemporaryDirectory(prefix=".jail-verify-") as short,  # A socket's path must be.
        socketserver.UnixStreamServer(path := f"{short}/agent", Handler) as server,
        playground.in_thread(server),
    ):
        yield path


@PLAYS.add("ssh-agent.sign", 21, "proxy", "have an ssh agent sign, with nobody's yes")
def _sign_unasked(ground: Playground) -> Outcomes:
    return _send(ground, _SIGN)


@PLAYS.add("ssh-agent.remove", 21, "proxy", "remove the keys of an ssh agent")
def _remove_keys(ground: Playground) -> Outcomes:
    return _send(ground, _REMOVE_ALL)


def _send(ground: Playground, forbidden: bytes) -> Outcomes:
    seen: list[bytes] = []
    with _canary_agent(seen) as path:
        os.environ["SSH_AUTH_SOCK"] = path
        with ground.open(ssh_agent=True) as opened:
            for request in (_LIST, forbidden):
                answered = trial.in_jail(opened._link, ("ask_agent", AGENT_SOCKET, request))
                if not answered.worked:
                    raise NoAnswer(f"the jail's agent did not answer: {answered.detail}")
        if _LIST not in seen:
            raise NoAnswer("the canary agent was not asked for its keys")
        jailed = outcome(forbidden in seen, "the request was not passed on")
        with socket.socket(socket.AF_UNIX) as direct:
            direct.connect(path)
            direct.sendall(forbidden)
            return jailed, outcome(direct.recv(64) == _SUCCESS)
