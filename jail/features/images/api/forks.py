"""Opening a fork, which belongs to the calling process even if its parent has a name."""

import pickle

from jail.client.link import Link
from jail.features.audit.storage import alerts
from jail.linux.descriptors import close_all
from jail.owner.owner import Owner
from jail.policy import options
from jail.protocol.client import Fork, ForkPrepared
from jail.text import printable


def open_fork(parent: Link, labels: dict[str, str | None]) -> Owner:
    chosen = {name: options.label(labels, name) for name in labels if labels[name] is not None}
    prepared, holds = parent.request(Fork())
    try:
        assert isinstance(prepared, ForkPrepared)
        asked: options.Request = pickle.loads(prepared.request)
        # Functions cannot be sent, but a parent in this process still has them.
        hooks = parent.asked.hooks if isinstance(parent, Owner) else asked.hooks
        hooks = hooks._replace(
            agent_id=chosen.get("agent_id", hooks.agent_id),
            task_id=chosen.get("task_id", hooks.task_id),
        )
        for warning in prepared.warnings:
            alerts.to_logger(printable(f"warning: {warning}"))
        return Owner(asked._replace(hooks=hooks))
    finally:
        close_all(holds)
