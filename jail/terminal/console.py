"""jail's own words on the terminal. Anything may be hostile, so everything is escaped."""

from __future__ import annotations

import os
import sys
import time

from jail.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

FAILED = 125
# Set while a command has the terminal. It returns True if it will show the alert later.
hold_alert: Callable[[str], bool] | None = None


def say(message: str) -> None:
    """One line on stderr."""
    end = "\r\n" if os.isatty(2) else "\n"  # The terminal may be raw.
    try:
        os.write(2, f"jail: {printable(message)}{end}".encode(errors="backslashreplace"))
    except OSError:  # Nobody is left to tell.
        return


def alert(message: str) -> None:
    if hold_alert is None or not hold_alert(message):
        say(message)


def confirm(question: str, instead: str = "pass --yes") -> bool:
    sys.stdout.flush()
    os.write(2, f"jail: {printable(question)} [y/N] ".encode(errors="backslashreplace"))
    answer = sys.stdin.readline()
    if not answer:
        os.write(2, b"\n")
        say(f"there was nobody to ask, so nothing was changed; {instead}")
    return answer.strip().lower() in ("y", "yes")


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def say_staged(stage: str) -> None:
    say(
        f"staged as {stage}; see `jail diff`, then `jail apply` or `jail discard`, "
        f"or go on with `--resume {stage}`"
    )


def show(line: str = "", colour: str = "") -> None:
    """One line on stdout. `colour` is an SGR code, such as 31 for red."""
    text = printable(line, keep="\t")
    if colour:
        text = f"\x1b[{colour}m{text}\x1b[m"
    sys.stdout.buffer.write(text.encode(errors="backslashreplace") + b"\n")
    if sys.stdout.line_buffering:
        sys.stdout.buffer.flush()


def show_lines(text: str) -> None:
    """For text of ours, in which hostile parts are already escaped."""
    for line in text.removesuffix("\n").split("\n"):
        show(line)


def show_json(value: object) -> None:
    import json

    show(json.dumps(value).replace("\x7f", "\\u007f"))


def show_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        show("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
