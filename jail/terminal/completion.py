"""Shell completion of names. It only lists, and on any failure it offers nothing."""

from collections.abc import Callable, Iterable
from typing import Any

from jail import feature_table
from jail.errors import JailError

# Gets the parameters that the command line has so far.
Lister = Callable[[dict[str, Any]], Iterable[str]]


def of(lister: Lister) -> Callable[[Any, object, str], list[str]]:
    """A `shell_complete` for click."""

    def complete(ctx: Any, param: object, start: str) -> list[str]:
        try:
            return [n for n in lister(ctx.params) if n.startswith(start) and n.isprintable()]
        except (OSError, JailError):
            return []

    return complete


def of_option(name: str) -> Callable[[Any, object, str], list[str]]:
    """For an option that every jail-building subcommand has, and whose values a feature stores."""
    return of(lambda given: feature_table.load(feature_table.OPTION_VALUES[name])(given))
