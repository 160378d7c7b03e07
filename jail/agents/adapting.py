"""What the tools and the SDK adapters share."""

import contextlib
from collections.abc import Iterator
from typing import Any

from jail import AsyncJail, Jail
from jail.agents.reply import FOR_THE_OPERATOR, is_policy
from jail.result import Result
from jail.text import printable

UNSTARTED = 125


@contextlib.contextmanager
def extra(name: str, package: str) -> Iterator[None]:
    """Around the imports of an SDK."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        message = f"this adapter needs the extra: install agent-jail[{name}]"
        raise ModuleNotFoundError(message, name=package) from None


def both(jail: Jail | AsyncJail) -> tuple[Jail, AsyncJail]:
    """One open jail under its two interfaces. SDKs mix them."""
    if isinstance(jail, AsyncJail):
        return jail.blocking, jail
    if not isinstance(jail, Jail):
        raise TypeError(f"expected an open jail.Jail or jail.AsyncJail, not {type(jail).__name__}")
    return jail, AsyncJail.of(jail)


def shorter(jail: Jail, wanted: float | None) -> float | None:
    """A model's timeout if it is below the profile's. Otherwise None, which leaves that."""
    if wanted is None or not wanted < (jail.profile.timeout or 10**9):
        return None
    return max(wanted, 0.001)


def refusal(reason: object) -> str:
    return f"refused by the jail's policy: {reason}"


def remarks(result: Result[Any]) -> str:
    """Lines for a model, which would otherwise take a refusal for a fault to work around."""
    lines = [refusal(denial) if is_policy(denial) else str(denial) for denial in result.denials]
    if result.status == "not_found":
        lines += result.warnings
    elif result.hints:
        lines += (*map(str, result.hints), FOR_THE_OPERATOR)
    return "".join(f"\njail: {printable(line)}" for line in lines)
