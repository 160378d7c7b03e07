"""What a model is told."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from jail.result import Denial, Hint
from jail.text import printable

FOR_THE_OPERATOR = (
    "Any option or setting named here is for the operator: you cannot change it, but you may ask "
    "for it."
)
_POLICY = (
    "This is the sandbox's policy, not a fault, so do not retry or work around it. "
    + FOR_THE_OPERATOR
)


@dataclass(frozen=True)
class Reply:
    """The outcome of one tool call. `images` are PNG files, and `data` is the text as JSON fields.

    There is no `data` if the tool did not run.
    """

    text: str
    is_error: bool = False
    images: tuple[bytes, ...] = ()
    data: dict[str, Any] | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        # A file name that is not UTF-8 must not stop the reply from being sent as JSON.
        object.__setattr__(self, "text", _encodable(self.text))
        if self.data:
            texts = {k: _encodable(v) for k, v in self.data.items() if isinstance(v, str)}
            object.__setattr__(self, "data", self.data | texts)


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def refusal(*reasons: object) -> str:
    return "\n".join([*(f"Refused: {reason}" for reason in reasons), _POLICY])


def is_policy(denial: Denial) -> bool:
    """A program also fails to start for want of a mode bit or a #! line, which a model can mend."""
    return denial.reason.is_policy


def explanation(denials: Iterable[Denial], failed: bool, hints: Iterable[Hint]) -> str:
    """What policy had to do with a run. Programs try many system calls in passing."""
    relevant = [denial for denial in denials if failed or denial.kind != "syscall"]
    reasons = [shortened(printable(str(denial)), 500) for denial in relevant[-10:]]
    guesses = [shortened(f"Sandbox policy, {hint}", 800) for hint in hints]
    if any(map(is_policy, relevant)):
        return lines(refusal(*reasons), *guesses)
    error = f"Error: {reasons[0]}" if reasons else ""
    return lines(error, *guesses, FOR_THE_OPERATOR if guesses else "")


def shortened(text: str, most: int, gap: bool = False) -> str:
    """Keep the start and the end. `gap` says that the middle has been cut once already."""
    if len(text) <= most:
        return f"{text}\n[the middle of this output was left out]" if gap else text
    mark = "\n[... the middle is left out ...]\n"
    half = max(most - len(mark), 2) // 2
    return text[:half] + mark + text[-half:]


def lines(*parts: str) -> str:
    return "\n".join(part.removesuffix("\n") for part in parts if part)
