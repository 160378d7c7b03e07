"""An owner's side of its proxy: starting it, and remembering what it refused."""

import collections
import dataclasses
import itertools
import socket

from jail.errors import SetupError
from jail.features.audit.storage import alerts
from jail.features.network import storage as answers
from jail.features.network.owner import java_store, ssh_agent
from jail.features.network.owner.callbacks import Callbacks
from jail.features.network.owner.proxy import Proxy
from jail.features.network.owner.ssh_consent import Consent
from jail.features.network.plan import egress
from jail.features.network.plan.ssh import Agent
from jail.features.network.storage import Answers
from jail.owner.launcher import Launcher
from jail.owner.part import Finished, Opening, Part
from jail.policy.hosts import Destination
from jail.protocol.client import Description
from jail.protocol.launcher import OpenSocket
from jail.protocol.spec import Supplied
from jail.result import Denial


class Network(Part):
    _launcher: Launcher

    def __init__(self, opening: Opening) -> None:
        plan, hooks = opening.plan, opening.asked.hooks
        agent, planned = plan.facts.get(Agent), egress.of(plan)
        if opening.asked.needs_ssh_agent and agent and agent.socket:
            ssh_agent.check_running(agent.socket)
        self._log, self._count = opening.log, itertools.count(1)
        self._refusals: collections.deque[tuple[int, Denial]] = collections.deque(maxlen=1000)
        self._agent_problems: dict[str, int] = {}  # Each of the few, and when it was last met.
        self._ask_person, self._say = hooks.ask, hooks.say or alerts.to_logger
        self._answers = None
        if answers.are_kept(plan) and hooks.takes_stored_answers and not hooks.verifying:
            self._answers = Answers(plan.host.state_dir, plan.workspace)
            self._answers.load()  # A file that cannot be read stops the launch, and says why.
        ask = self._ask if hooks.ask and plan.profile.ask else None
        callbacks = Callbacks(ask, self._refuse, self._record, self._is_remembered)
        self._proxy = Proxy(
            dataclasses.replace(plan.profile, credentials=planned.credentials),
            callbacks,
            bundle=planned.bundle,
            direct=hooks.verifying,
            inside=self.socket_inside,
            own_port=planned.proxy_port,
            logins=planned.logins,
        )
        self._java_store = b""
        if (stores := planned.java_stores) is not None:
            self._java_store = java_store.make(planned.bundle + self._proxy.authority, stores)
        self._agent = self._consent = None
        if agent:
            confirm = hooks.confirm if plan.profile.ask else None
            self._consent = Consent(
                plan.profile, agent.known_hosts, confirm, may_commit=opening.asked.needs_ssh_agent
            )
            self._agent = ssh_agent.AgentFilter(agent, self._consent, callbacks, self._note)

    def supply(self, supplied: Supplied) -> Supplied:
        return supplied._replace(authority=self._proxy.authority, java_store=self._java_store)

    def describe(self, description: Description) -> None:
        description.published = self._proxy.published

    def start(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._proxy.start(launcher.listeners, self._agent.serve if self._agent else None)

    def close(self) -> None:
        self._proxy.close()

    def socket_inside(self, family: int) -> socket.socket:
        """A new socket of the jail's network namespace."""
        return socket.socket(fileno=self._launcher.call(OpenSocket(int(family)))[1][0])

    def _note(self, agent_problem: str) -> None:
        self._agent_problems[agent_problem] = next(self._count)

    def _ask(self, host: str, port: int) -> bool:
        assert self._ask_person is not None
        approval, destination = self._ask_person(host, port), Destination(host, port)
        if approval != "always":
            return approval is True
        try:
            if self._answers:
                self._answers.add(destination)
        except (OSError, SetupError) as error:
            self._say(f"{destination} is allowed in this jail, but that was not stored: {error}")
        return True

    def _is_remembered(self, destination: Destination) -> bool:
        """Read each time, so that an answer given in one jail serves those that are open too."""
        try:
            return self._answers is not None and destination in self._answers.load()
        except (OSError, SetupError) as error:
            self._say(f"the stored answers were not used: {error}")
            return False

    def _refuse(self, denial: Denial) -> None:
        self._refusals.append((next(self._count), denial))
        self._log.refused(denial)

    def _record(self, action: str, destination: Destination | str, detail: str) -> None:
        """Raises if it cannot be written, and then the connection is not made."""
        if action == "request":
            self._log.write(action, "low", "sent", f"{destination} {detail}")
        else:
            self._log.write(action, "medium", detail, str(destination))
        if self._consent and action == "network" and isinstance(destination, Destination):
            self._consent.note_connection(destination)

    def mark(self) -> int:
        return next(self._count)

    def review(self, finished: Finished, mark: int) -> None:
        refused = (denial for at, denial in self._refusals.copy() if at > mark)
        finished.refused += dict.fromkeys(refused)
        if finished.ending.exit_code != 0:
            problems = self._agent_problems.copy()
            finished.warnings += (text for text, at in problems.items() if at > mark)
