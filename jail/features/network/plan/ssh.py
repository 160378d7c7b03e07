"""The jail's /etc/ssh, and which agent of the caller's it may use."""

import os
import shlex
import stat
from typing import NamedTuple

from jail.errors import SetupError
from jail.features.network.plan.egress import Egress
from jail.linux.landlock_rights import PathRule, Right
from jail.plan import untrusted
from jail.plan.draft import Draft
from jail.plan.plan import Plan
from jail.plan.planner import JailDraft, Planner
from jail.protocol.spec import Spec
from jail.text import printable

# /dev is always the jail's own, and read-only. So no command can replace this socket.
AGENT_SOCKET = "/dev/ssh-agent"
VARIABLES = ("SSH_AUTH_SOCK", "GIT_CONFIG_PARAMETERS")
START_AN_AGENT = 'run `eval "$(ssh-agent)"; ssh-add` outside, and start the jail from that shell'
_CONNECT_SCRIPT = "/etc/ssh/jail-connect"
_SCRIPT_NEEDS = ("sh", "bash", "cat")

# Bash can open a TCP connection by itself, and far more hosts have it than have nc or socat.
_CONNECT = r"""
case $1 in *:*) target="[$1]:$2" ;; *) target="$1:$2" ;; esac
fail() {
    printf '%s\n' "$1" >&2
    [ -z "$note" ] || printf 'jail: %s\n' "$note" >&2
    exit 1
}
[ -z "$3" ] || note="your ProxyCommand for this host is not run in the jail; ProxyJump would be"
[ -n "$proxy" ] || fail "jail: $target: the jail has no network; allow it with --allow-host $target"
exec 3<>"/dev/tcp/127.0.0.1/$proxy" || exit
printf 'CONNECT %s HTTP/1.0\r\n\r\n' "$target" >&3
read -r _ status _ <&3
while read -r line <&3 && [ "$line" != $'\r' ]; do :; done
[ "$status" = 200 ] || fail "$(cat <&3)"
cat <&0 >&3 2>/dev/null &
exec cat <&3
"""


class Agent(NamedTuple):
    """The caller's ssh agent."""

    socket: str | None  # On the host.
    problem: str = ""  # Why there is no socket,
    fix: str = ""  # and what to do about it.
    signing_key: str | None = None  # The public key with which git signs.
    known_hosts: str = ""  # The entries of the caller's files, by which a server is recognised.


def find_agent(draft: Draft) -> Agent:
    path = draft.host.variable("SSH_AUTH_SOCK") or ""
    found = draft.host.resolve(os.path.join("/", path))
    if not (path.startswith("/") and stat.S_ISSOCK(found.mode)):
        return Agent(None, "no agent is running: SSH_AUTH_SOCK names no socket", START_AN_AGENT)
    if not draft.is_trusted(found):  # A jail could point it at any other socket of the host.
        tree = draft.earlier_tree(found)
        fix = untrusted.reason(tree) if tree else "keep it outside what the jail can write"
        return Agent(None, f"jailed code could have replaced the agent's socket {path}", fix)
    return Agent(path)  # Not resolved: a terminal multiplexer repoints such a link at each login.


class SigningKey(NamedTuple):
    """Git's planner names it, so that the agent's filter can say if the agent lacks it."""

    public: str


class SshPlanner(Planner):
    _agent: Agent | None = None  # If the profile grants it.

    def add_defaults(self) -> None:
        draft, profile = self.draft, self.draft.profile
        if profile.ssh_agent:
            self._agent = agent = find_agent(draft)
            if draft.request.needs_ssh_agent and agent.socket is None:
                raise SetupError(printable(f"--ssh-agent: {agent.problem}; {agent.fix}"))
            draft.variables["SSH_AUTH_SOCK"] = AGENT_SOCKET
        proxy_port = (draft.facts.get(Egress) or Egress()).proxy_port
        if profile.allow_exec is not None:
            allowed = set(map(os.path.basename, profile.allow_exec))
            if "ssh" not in allowed:
                return
            if proxy_port and (lacking := [name for name in _SCRIPT_NEEDS if name not in allowed]):
                options = " ".join(f"--allow-exec {name}" for name in lacking)
                draft.warnings.append(f"ssh reaches the proxy through a script; add {options}")
        known_hosts = _add_settings(draft, proxy_port, self._agent)
        if self._agent:
            self._agent = self._agent._replace(known_hosts=known_hosts)

    def adjust_spec(self, spec: Spec) -> Spec:
        if self._agent is None:
            return spec
        landlock = (*spec.landlock, PathRule(AGENT_SOCKET, Right.CONNECT))
        return spec._replace(landlock=landlock, agent_socket=AGENT_SOCKET)

    def conclude(self, plan: Plan) -> None:
        if self._agent:
            key = self.draft.facts.get(SigningKey)
            plan.facts.add(self._agent._replace(signing_key=key.public if key else None))


def _add_settings(draft: JailDraft, proxy_port: int | None, agent: Agent | None) -> str:
    """Returns the entries of the known_hosts files that it has copied."""
    # With -p and --norc, bash reads no start-up file, which could print into the connection.
    connect = f"ProxyCommand bash --norc -p {_CONNECT_SCRIPT} '%h' %p"
    lines, note = [], "ssh has your keys, known hosts and host aliases only with --ssh-agent"
    known_hosts = ""
    if agent:
        from jail.features.network.plan.ssh_settings import Copier

        copier = Copier(draft, connect)
        lines, note = copier.lines(), ""
        known_hosts = copier.known_hosts
        if copier.left_out_a_match:
            note = "a Match section of your ssh settings is left out: the jail cannot judge it"
    if draft.account.uid == 0:  # Only root has another name in the jail.
        lines.append(f"User {draft.account.name}")
    if proxy_port is None:  # The jail's own loopback, and --allow-port, need no proxy.
        lines.append("Match !host localhost,127.*,::1")
    draft.files["/etc/ssh/ssh_config"] = "\n".join([*lines, connect, ""])
    draft.files[_CONNECT_SCRIPT] = f"proxy={proxy_port or ''} note={shlex.quote(note)}{_CONNECT}"
    return known_hosts
