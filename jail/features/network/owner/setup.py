"""What a jail's network needs before the jail is built. Whatever can fail, fails here."""

import dataclasses
from typing import TYPE_CHECKING

from jail.features.network.owner import credentials, java_store
from jail.features.network.owner.decisions import Decisions
from jail.features.network.owner.upstream import Upstreams
from jail.features.network.plan import egress
from jail.features.network.plan.ssh import Agent
from jail.owner.part import Opening
from jail.policy.hosts import Rules
from jail.protocol.spec import Supplied

if TYPE_CHECKING:
    from jail.features.network.owner.authority import Authority


class Setup:
    def __init__(self, opening: Opening) -> None:
        plan, hooks = opening.plan, opening.asked.hooks
        self.planned = planned = egress.of(plan)
        self.profile = profile = dataclasses.replace(plan.profile, credentials=planned.credentials)
        self.agent, self.may_commit = plan.facts.get(Agent), opening.asked.needs_ssh_agent
        if self.may_commit and self.agent and self.agent.socket:
            from jail.features.network.owner import ssh_agent

            ssh_agent.check_running(self.agent.socket)
        self.rules = Rules(profile.reachable, profile.deny_hosts)
        self.decisions = decisions = Decisions(opening)
        self.upstreams = Upstreams() if planned.proxy_port and not hooks.verifying else None
        self.secrets = [credentials.load(credential) for credential in profile.credentials]
        self.secrets += map(credentials.of_login, planned.logins)
        # A program reads its authorities as it starts, so the jail's cannot wait for an answer.
        has_answer = any(each.downloads_only for each in decisions.stored_at_launch.values())
        self.authority: Authority | None = None
        if self.secrets or profile.requests or decisions.may_be_answered or has_answer:
            from jail.features.network.owner import authority  # It is slow to load.

            self.authority, decisions.can_read_tls = authority.Authority(), True

    def supply(self, supplied: Supplied) -> Supplied:
        certificate = self.authority.certificate if self.authority else ""
        if (stores := self.planned.java_stores) is not None:
            store = java_store.make(self.planned.bundle + certificate, stores)
            supplied = supplied._replace(java_store=store)
        return supplied._replace(authority=certificate)
