"""What became of one cell. All of its text was chosen by jailed code."""

from dataclasses import dataclass
from typing import Any

from jail.result import Denial, Hint, Status


@dataclass(frozen=True)
class CellError:
    """The exception that a cell raised, or else Timeout, Cancelled or KernelEnded."""

    name: str
    value: str
    traceback: str


@dataclass(frozen=True, kw_only=True)
class RichResult:
    """One thing that a cell displayed, in each form that it has. `html` is not sanitised."""

    text: str | None = None
    html: str | None = None
    json: Any = None
    png: bytes | None = None
    is_value: bool = False  # It is the last expression's value.


@dataclass(frozen=True, kw_only=True)
class Execution:
    """The outcome of `Interpreter.run_code`. docs/agents.md describes each field."""

    value: str | None
    stdout: str
    stderr: str
    output: str
    error: CellError | None
    results: tuple[RichResult, ...]
    truncated: tuple[str, ...]
    left_out: tuple[str, ...]
    status: Status
    exit_code: int
    duration: float
    note: str
    restarted: bool
    denials: list[Denial]
    hints: list[Hint]
    warnings: list[str]
    id: str
