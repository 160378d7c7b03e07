"""What the planner has chosen for the jail's home, and the owner puts there."""

from typing import Any, NamedTuple

Table = dict[str, Any]
MAX_FILE = 16 << 20


class Document(NamedTuple):
    """A file of settings, which the agent saves too."""

    wanted: Table
    enforced: Table  # The part of `wanted` that is put back at each start.
    only_if_absent: bool = False


class Bundle(NamedTuple):
    """One agent's. The keys are paths from the top of the jail's home."""

    agent: str
    copies: dict[str, str]  # Each with its path on the host, which has no link in it.
    documents: dict[str, Document]
    notes: list[str]  # What stayed outside. A lasting home's user hears each note once.


class Bundles(tuple[Bundle, ...]):
    """The fact in the plan."""
