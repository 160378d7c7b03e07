"""Whether the user's key may sign something: a login to an allowed server, or after a yes."""

import base64
import contextlib
import hashlib
import time
from typing import NamedTuple

from jail.features.network.owner.confirmations import Confirmations
from jail.features.network.plan.ssh_keys import split_string
from jail.policy.hosts import Destination, Rules
from jail.policy.profile import Profile
from jail.result import Denial
from jail.threads import in_thread

_SIGNED_FILE, _LOGIN_REQUEST = b"SSHSIG", b"\x32"
_MOST_REACHED = 1024
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_ASK = "to be asked, run jail on a terminal with --ask"


class Purpose(NamedTuple):
    """What a signature is good for."""

    text: str
    is_allowed: bool = False
    advice: str = _ASK
    fix: tuple[str, ...] = ()


class Consent:
    """With `may_commit` the user has said yes to commits."""

    def __init__(
        self,
        profile: Profile,
        known_hosts: str,
        confirmations: Confirmations,
        *,
        may_commit: bool,
    ) -> None:
        self._known_hosts, self._may_commit = known_hosts, may_commit
        self._confirmations = confirmations
        self._rules = Rules(profile.reachable, profile.deny_hosts)
        self._forwarded = [Destination(host, port) for port in profile.ports for host in _LOOPBACK]
        self._reached: dict[Destination, None] = {}

    def note_connection(self, destination: Destination) -> None:
        """The proxy has allowed it, perhaps by a wildcard or an answer. Called in any thread."""
        self._reached[destination] = None
        for oldest in list(self._reached)[:-_MOST_REACHED]:
            self._reached.pop(oldest, None)

    async def purpose(self, data: bytes, binding: bytes) -> Purpose:
        """Of a signature of `data` (PROTOCOL.sshsig, and RFC 4252, section 7)."""
        with contextlib.suppress(ValueError):
            if data.startswith(_SIGNED_FILE):
                return self._signed_file(_word(data.removeprefix(_SIGNED_FILE)))
            session, rest = split_string(data)
            if rest.startswith(_LOGIN_REQUEST):
                user = _word(rest[1:])
                return await in_thread(lambda: self._login(user, session, binding))
        return Purpose(f"{len(data)} bytes of other data")

    def _signed_file(self, namespace: str) -> Purpose:
        if namespace != "git":
            return Purpose(f"signature for {namespace}")
        advice = "let it sign commits and tags with --ssh-agent"
        return Purpose("signature for git", self._may_commit, advice, ("--ssh-agent",))

    def _login(self, user: str, session: bytes, binding: bytes) -> Purpose:
        from jail.features.network.owner import ssh_servers  # It is slow to load.

        host_key = ssh_servers.proven_host_key(binding, session, time.time())
        if host_key is None:
            advice = f"OpenSSH 8.9 and later tell the agent the server; or else, {_ASK}"
            return Purpose(f"login as {user} to ANY server that the command picks", False, advice)
        known = ssh_servers.KnownAs(self._known_hosts, host_key)
        named = list(known.servers())
        listed = (Destination(p.host, p.port or 22) for p in self._rules.allow)
        allowed = [each for each in (*named, *listed) if self._rules.by_name(each).allowed]
        for server in (*reversed(list(self._reached)), *self._forwarded, *allowed):
            if known.is_key_of(server):
                return Purpose(f"login as {user} to {server}", True)
        if named:
            decision = self._rules.by_name(named[0])
            return Purpose(f"login as {user} to {named[0]}", False, decision.hint, decision.fix)
        shown = fingerprint(base64.b64decode(host_key.key))
        advice = (
            "your known hosts have that key for no allowed server: connect to it once outside "
            "the jail, and name it with --allow-host HOST:PORT"
        )
        return Purpose(f"login as {user} to the server with the key {shown}", False, advice)

    async def refusal(self, key: str, purpose: Purpose) -> Denial | None:
        """None if the key with this fingerprint may sign. It may ask a person."""
        question = f"let your ssh key {key} sign this: {purpose.text}?"
        if purpose.is_allowed or await self._confirmations.is_approved(question):
            return None
        rule = f"you have not allowed your key to sign this: {purpose.text}"
        return Denial("network", "ssh-agent", rule, purpose.advice, fix=purpose.fix)


def fingerprint(key: bytes) -> str:
    """As `ssh-add -l` shows a plain key's."""
    return "SHA256:" + base64.b64encode(hashlib.sha256(key).digest()).decode().rstrip("=")


def _word(data: bytes) -> str:
    """The command chooses this string. Escaped, it cannot pass for a part of our question."""
    return "".join(
        chr(byte) if 0x20 < byte < 0x7F else f"\\x{byte:02x}" for byte in split_string(data)[0][:64]
    )
