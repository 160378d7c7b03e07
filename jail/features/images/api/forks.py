"""Asking a jail for a snapshot, or for the request that opens a fork of it."""

import contextlib
import pickle
from collections.abc import Iterator

from jail.client.link import Link
from jail.errors import ProfileError
from jail.features.audit.storage import alerts
from jail.features.images.messages import Fork, ForkPrepared, Snapshot, SnapshotMade
from jail.features.images.storage.store import Image, checked_name
from jail.linux.descriptors import close_all
from jail.policy import options
from jail.policy.profile import Profile
from jail.text import printable


def snapshot(link: Link, profile: Profile, name: str) -> Image:
    checked_name(name)
    if profile.image is None:
        raise ProfileError(
            "only a jail that runs on an image has a root to snapshot; open it with --image"
        )
    return Image(*link.ask(Snapshot(name), SnapshotMade).image)


def _obstacle(profile: Profile) -> str | None:
    if profile.workspace_mode == "write":
        return "both jails would write to the host's workspace"
    if profile.workspace_mode == "stage":
        return "a stage belongs to one jail"
    has_layer = profile.image or profile.workspace_mode == "scratch"
    return None if has_layer else "the jail has no files of its own"


@contextlib.contextmanager
def fork_request(
    parent: Link, profile: Profile, hooks: options.Hooks | None, labels: dict[str, str | None]
) -> Iterator[options.Request]:
    """Open the fork inside the block. `hooks` are those of a parent in this process."""
    if obstacle := _obstacle(profile):
        advice = "use scratch=True, and upload the files or grant them with mount="
        raise ProfileError(f"cannot fork: {obstacle}; {advice}")
    chosen = {name: options.label(labels, name) for name in labels if labels[name] is not None}
    prepared, holds = parent.request(Fork())
    try:
        assert isinstance(prepared, ForkPrepared)
        asked: options.Request = pickle.loads(prepared.request)
        hooks = hooks or asked.hooks
        hooks = hooks._replace(
            agent_id=chosen.get("agent_id", hooks.agent_id),
            task_id=chosen.get("task_id", hooks.task_id),
        )
        for warning in prepared.warnings:
            alerts.to_logger(printable(f"warning: {warning}"))
        yield asked._replace(hooks=hooks)
    finally:
        close_all(holds)
