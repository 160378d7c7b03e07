"""The jail's ssh agent: a filter in front of the caller's, which only lists keys and signs.

`ssh_consent.py` decides on each signature.
"""

import asyncio
import base64
import contextlib
import socket
from collections.abc import Callable

from jail.errors import SetupError
from jail.features.network.owner.callbacks import Callbacks
from jail.features.network.owner.ssh_consent import Consent, fingerprint
from jail.features.network.owner.streams import Activity, Stream
from jail.features.network.plan.ssh import START_AN_AGENT, Agent
from jail.features.network.plan.ssh_keys import split_string
from jail.reasons import Reason
from jail.result import Denial
from jail.text import printable

MAX_MESSAGE = 256 << 10  # As in OpenSSH.
MAX_CONNECTIONS = 16

_LIST, _SIGN, _EXTENSION = b"\x0b", b"\x0d", b"\x1b"
_FAILURE, _NO_KEYS = b"\x05", b"\x0c\0\0\0\0"
# Tells the agent which server a login is for. It only narrows what the connection can do, and
# keys that were added with `ssh-add -h` sign nothing without it.
_SESSION_BIND = _EXTENSION + b"\0\0\0\x18session-bind@openssh.com"
_REFUSED = {
    "add a key": (17, 25),
    "remove keys": (9, 18, 19),
    "load or unload a provider": (20, 21, 26),
    "lock or unlock": (22, 23),
}


def _connect(path: str) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.setblocking(False)  # For a Unix socket it then succeeds or fails at once.
        sock.connect(path)
    except OSError:
        sock.close()
        raise
    return sock


def check_running(path: str) -> None:
    try:
        _connect(path).close()
    except OSError:
        problem = f"no agent is running: nothing answers at {printable(path)}"
        raise SetupError(f"--ssh-agent: {problem}; {START_AN_AGENT}") from None


class AgentFilter:
    """`note` keeps a likely cause for the commands that are running, should they fail."""

    def __init__(
        self, agent: Agent, consent: Consent, callbacks: Callbacks, note: Callable[[str], None]
    ) -> None:
        self._consent = consent
        self._agent, self._callbacks, self._note = agent, callbacks, note
        self._slots = asyncio.Semaphore(MAX_CONNECTIONS)

    async def serve(self, client: Stream) -> None:
        """Each client gets its own connection, as the agent binds sessions to connections."""
        async with self._slots:
            agent = self._open(client.activity)
            with agent.sock if agent else contextlib.nullcontext():
                binding = b""  # The latest, since a forwarded agent gets one for each hop.
                while await client.fill():
                    request = await _receive(client)
                    if request.startswith(_SESSION_BIND):
                        binding = request.removeprefix(_SESSION_BIND)
                    answer = await self._answer(request, agent, binding)
                    if agent and request == _LIST:
                        self._note_missing_key(answer, is_login=bool(binding))
                    await _send(client, answer)

    def _open(self, activity: Activity) -> Stream | None:
        if self._agent.socket is None:
            self._explain(self._agent.problem, self._agent.fix)
            return None
        try:
            return Stream(_connect(self._agent.socket), activity)
        except OSError:
            self._explain("your agent no longer answers", START_AN_AGENT)
            return None

    def _explain(self, problem: str, fix: str) -> None:
        self._note(f"ssh-agent: {problem}; {fix}")

    def _note_missing_key(self, listing: bytes, is_login: bool) -> None:
        signing_key = self._agent.signing_key
        if listing == _NO_KEYS:
            self._explain("your agent holds no key", "run `ssh-add` outside")
        elif signing_key and not is_login and _blob(signing_key) not in listing:
            self._explain("your agent lacks git's user.signingKey", "`ssh-add` that key outside")

    async def _answer(self, request: bytes, agent: Stream | None, binding: bytes) -> bytes:
        kind = request[:1]
        if not _may_pass(request):
            if kind != _EXTENSION:  # Clients try extensions in passing.
                await self._callbacks.refuse(_refusal(request[0]))
            return _FAILURE
        if agent is None:
            return _NO_KEYS if request == _LIST else _FAILURE
        if kind == _SIGN and not await self._may_sign(request, binding):
            return _FAILURE
        await _send(agent, request)
        return await _receive(agent)

    async def _may_sign(self, request: bytes, binding: bytes) -> bool:
        blob, rest = split_string(request[1:])
        key = fingerprint(blob)
        purpose = await self._consent.purpose(split_string(rest)[0], binding)
        await self._callbacks.record("sign", f"{key} {purpose.text}", "requested")
        denial = await self._consent.refusal(key, purpose)
        if not purpose.is_allowed:
            answer = "declined" if denial else "approved"
            await self._callbacks.record("approval", f"{key} {purpose.text}", answer)
        if denial:
            await self._callbacks.refuse(denial)
        return denial is None


def _may_pass(request: bytes) -> bool:
    return request == _LIST or request.startswith((_SIGN, _SESSION_BIND))


async def _receive(stream: Stream) -> bytes:
    size = int.from_bytes(await stream.read_exactly(4))
    if not 0 < size <= MAX_MESSAGE:
        raise ValueError("an agent message is empty or too long")
    return await stream.read_exactly(size)


async def _send(stream: Stream, message: bytes) -> None:
    await stream.write(len(message).to_bytes(4) + message)


def _refusal(code: int) -> Denial:
    action = next((name for name, codes in _REFUSED.items() if code in codes), f"request {code}")
    rule = f"a jail may only list keys and sign, not {action}"
    return Denial("network", "ssh-agent", rule, "do that outside", Reason.NEVER)


def _blob(public_key: str) -> bytes:
    try:
        return base64.b64decode(public_key.split()[1])
    except (IndexError, ValueError):
        return b""
