"""The jail's /etc/ssh, and which agent of the caller's it may use."""

import os
import stat
from typing import NamedTuple

from jail.errors import SetupError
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


class Agent(NamedTuple):
    """The caller's ssh agent."""

    socket: str | None  # On the host.
    problem: str = ""  # Why there is no socket,
    fix: str = ""  # and what to do about it.
    signing_key: str | None = None  # The public key with which git signs.
    known_hosts: str = ""  # The entries of the caller's files, by which a server is recognised.
    left_out: tuple[str, ...] = ()  # Notes on the caller's settings that the jail lacks.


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
        allowed = profile.allow_exec
        if allowed is not None and "ssh" not in map(os.path.basename, allowed):
            return
        known_hosts, left_out = _add_settings(draft, self._agent)
        if self._agent:
            self._agent = self._agent._replace(known_hosts=known_hosts, left_out=left_out)

    def adjust_spec(self, spec: Spec) -> Spec:
        if self._agent is None:
            return spec
        landlock = (*spec.landlock, PathRule(AGENT_SOCKET, Right.CONNECT))
        return spec._replace(landlock=landlock, agent_socket=AGENT_SOCKET)

    def conclude(self, plan: Plan) -> None:
        if self._agent:
            key = self.draft.facts.get(SigningKey)
            plan.facts.add(self._agent._replace(signing_key=key.public if key else None))


def _add_settings(draft: JailDraft, agent: Agent | None) -> tuple[str, tuple[str, ...]]:
    """Returns the entries of the known_hosts files that it has copied, and what it has left out."""
    lines, known_hosts, left_out = [], "", tuple[str, ...]()
    if agent:
        from jail.features.network.plan.ssh_settings import Copier

        copier = Copier(draft)
        lines, known_hosts, left_out = copier.lines(), copier.known_hosts, tuple(copier.left_out)
    if (
        draft.account.uid == 0 and not draft.profile.has_root
    ):  # Only root has another name in the jail.
        lines.append(f"User {draft.account.name}")
    if lines:
        draft.files["/etc/ssh/ssh_config"] = "\n".join([*lines, ""])
    return known_hosts, left_out
