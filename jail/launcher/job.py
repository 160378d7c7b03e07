"""What the fork server gives a launcher, and the point at which a feature joins it."""

import socket
from collections.abc import Sequence
from typing import NamedTuple

from jail.facts import Facts
from jail.launcher.confined.supervisor import Supervisor
from jail.launcher.setup.bubblewrap import Progress
from jail.launcher.setup.confine import Filters
from jail.linux import mounts
from jail.linux.descriptors import closing
from jail.protocol.channel import Channel
from jail.protocol.spec import Spec, Supplied


class Job(NamedTuple):
    spec: Spec
    supplied: Supplied
    bubblewrap: Progress
    filters: Filters
    ignored_signals: list[int]
    control: Channel
    server: Channel
    owner: int  # A pidfd of the process that opened the jail.
    descriptors: Sequence[int]  # From the owner's parts.
    facts: Facts  # From the fork server's helpers.
    warnings: list[str]  # For the user. A step may add some.


def send_overlay(job: Job, merged: int) -> None:
    """With this handle the owner refreshes the jail's view of the workspace."""
    with socket.socket(fileno=job.descriptors[-1]) as owner, closing(mounts.pick(merged)) as handle:
        socket.send_fds(owner, [b"1"], [handle])


class LaunchStep:
    """A feature's share in building one jail. The methods are in the order in which they run."""

    def __init__(self, job: Job) -> None:
        """The launcher is still as the fork server is: the caller's user, in no namespace."""
        self.job = job

    def stored_mounts(self, init: int) -> dict[int, int]:
        """Detached mounts by step number. The launcher has the identity of --user now."""
        return {}

    def before_gathering(self) -> None:
        """It is in a throwaway copy of the host's mounts, from which the grants will be taken."""

    def after_gathering(self, trees: dict[int, int]) -> None:
        """`trees` has a detached mount for each step that needs one, by the step's number."""

    def set_sysctls(self) -> None:
        """It is in the jail's namespaces, whose /proc is still writable."""

    def switch_root(self) -> None:
        """It is in the jail's namespaces, and has attached nothing yet."""

    def open_sockets(self) -> dict[str, socket.socket]:
        """For the owner, by name. The tree is built, and the launcher has its capabilities."""
        return {}

    def before_confining(self, init: int, enforced: dict[str, str]) -> None:
        """The tree is built. Put in `enforced` what the feature really enforces."""

    def join_supervisor(self, supervisor: Supervisor) -> None:
        """The launcher is confined."""
