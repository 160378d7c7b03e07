"""Why something was refused, for programs to branch on."""

import enum


class Reason(enum.StrEnum):
    NOT_GRANTED = "not_granted"  # No rule grants it. An option or a profile could.
    HIDDEN = "hidden"
    READ_ONLY = "read_only"
    DENIED = "denied"  # A rule names it, and wins over any grant.
    NEVER = "never"  # It cannot be granted.
    NO_SPAWN = "no_spawn"  # The profile allows no child processes.
    LIMIT = "limit"
    PERMISSION = "permission"  # The file's own mode, or a wall that no rule describes.
    NOT_FOUND = "not_found"
    NOT_RUNNABLE = "not_runnable"  # It has no mode bit, or no #! line.
    NOT_REGULAR = "not_regular"  # A FIFO, socket or device.
    TOO_LARGE = "too_large"

    @property
    def is_policy(self) -> bool:
        """Whether the jail's rules refused it, as opposed to what the thing itself is."""
        return self not in _OF_THE_THING


_OF_THE_THING = (Reason.NOT_FOUND, Reason.NOT_RUNNABLE, Reason.NOT_REGULAR, Reason.TOO_LARGE)
