"""jail's own failures, classed by whose fault they are."""

from __future__ import annotations

import errno

from jail.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from jail.reasons import Reason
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


class NotRunningError(SetupError):
    """No jail of that name is running, or the jail has ended."""


class AlreadyRunningError(SetupError):
    """A jail of that name is running. With ``exist_ok=True``: it has other grants."""


class DeniedError(JailError):
    """The jail refused a file method. ``reason`` says why."""

    def __init__(self, *args: object, reason: Reason | None = None) -> None:
        super().__init__(*args)
        self.reason = reason


class PolicyDeniedError(DeniedError, PermissionError):
    """A DeniedError whose reason is one of the jail's rules."""


def denied(message: str, reason: Reason) -> DeniedError:
    if not reason.is_policy:
        return DeniedError(message, reason=reason)
    error = PolicyDeniedError(message, reason=reason)
    error.errno, error.strerror = errno.EACCES, str(error)
    return error


class StageError(JailError):
    """A stage does not exist, is in use, or cannot be read."""


class CommandError(JailError):
    """A command run with ``check=True`` failed. ``result`` holds what happened."""

    def __init__(self, message: str, result: Result[Any]) -> None:
        super().__init__(message, result)
        self.result = result


class host_failures:
    """In this block, running out of disk, descriptors or threads is a SetupError like any other."""

    def __init__(self, doing: str) -> None:
        self._doing = doing

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # One without an errno is the caller's own, such as a TimeoutError from an alarm.
        if isinstance(error, OSError) and error.errno and not isinstance(error, JailError):
            about = f" ({printable(str(error.filename))})" if error.filename else ""
            raise SetupError(f"cannot {self._doing}: {error.strerror or error}{about}") from error
        if type(error) is RuntimeError and error.args == ("can't start new thread",):
            problem = "no thread is left; raise `ulimit -u` or TasksMax"
            raise SetupError(f"cannot {self._doing}: {problem}") from error


class NobodyToAsk(Exception):
    """A named jail has no client to put the proxy's question to. A later one may be asked."""
