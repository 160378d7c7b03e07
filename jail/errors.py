"""jail's own failures, classed by whose fault they are."""

from __future__ import annotations

from jail.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from jail.result import Result


class JailError(Exception):
    """The base of every error that jail raises. Hostile names in its message are escaped."""

    def __str__(self) -> str:
        return printable(str(self.args[0]) if self.args else "")


class ProfileError(JailError, ValueError):
    """The profile, an option or the command is malformed. Nothing was started."""


class SetupError(JailError):
    """This host could not build or keep the jail. The command was not started."""

    def __str__(self) -> str:
        """A cause and then its fixes, a line each. So escape a hostile name before it goes in."""
        return printable(str(self.args[0]) if self.args else "", keep="\n")


class DeniedError(JailError):
    """The jail refused a file method."""


class StageError(JailError):
    """A stage does not exist, is in use, or cannot be read."""


class CommandError(JailError):
    """A command run with ``check=True`` failed. ``result`` holds what happened."""

    def __init__(self, message: str, result: Result[Any]) -> None:
        super().__init__(message, result)
        self.result = result
