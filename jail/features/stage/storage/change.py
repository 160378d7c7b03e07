"""One staged change."""

from dataclasses import dataclass
from typing import Literal

from jail.linux.tree import Kind


@dataclass(frozen=True, kw_only=True)
class Change:
    """One staged change. A path whose kind changed is a deletion and then an addition."""

    path: str
    action: Literal["added", "changed", "deleted"]
    kind: Kind
    mode: int
    old_mode: int | None = None
    executed: bool = False
    """The host would run it, or what it says, without being asked."""
    conflict: bool = False
    """The host has changed this path since the stage began, and the two cannot be merged."""
    merged: bool = False
    """The host has changed other lines of this file, and `apply` keeps both edits."""
