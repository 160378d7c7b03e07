"""Putting a jail's proxy together. This is loaded when the jail first uses its network."""

import socket
from collections.abc import Callable

from jail.features.network.owner.callbacks import Callbacks
from jail.features.network.owner.client_connection import ProxyConfig
from jail.features.network.owner.confirmations import Confirmations
from jail.features.network.owner.connector import Connector
from jail.features.network.owner.proxy import Handler, Proxy
from jail.features.network.owner.request_gate import RequestGate
from jail.features.network.owner.setup import Setup
from jail.features.network.owner.ssh_agent import AgentFilter
from jail.features.network.owner.ssh_consent import Consent
from jail.features.network.owner.trust import Trust
from jail.features.network.request_rules import RequestRules


def start(setup: Setup, inside: Callable[[int], socket.socket]) -> tuple[Proxy, Handler | None]:
    """Also returns what serves the jail's ssh agent, if it has one."""
    decisions, profile, planned = setup.decisions, setup.profile, setup.planned
    ask = decisions.ask if decisions.can_ask else None
    callbacks = Callbacks(ask, decisions.refuse, decisions.record, decisions.remembered)
    requests = RequestRules(profile, planned.git_hosts)
    confirmations = Confirmations(decisions.confirm)
    config = ProxyConfig(
        Connector(setup.rules, requests, setup.upstreams, callbacks, inside, planned.proxy_port),
        setup.secrets,
        setup.authority.context_for if setup.authority else None,
        Trust(planned.bundle),
        RequestGate(requests, confirmations, callbacks),
        callbacks,
    )
    if setup.agent is None:
        return Proxy(config, inside), None
    asked = confirmations if profile.ask else Confirmations(None)
    consent = Consent(profile, setup.agent.known_hosts, asked, may_commit=setup.may_commit)
    decisions.on_connection = consent.note_connection
    return Proxy(config, inside), AgentFilter(setup.agent, consent, callbacks, decisions.note).serve
