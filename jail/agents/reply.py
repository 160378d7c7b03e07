"""What a model is told."""

from collections.abc import Iterable
from dataclasses import dataclass

from jail.result import Denial
from jail.text import printable

_POLICY = (
    "This is the sandbox's policy, not a fault, so do not retry or work around it. Any option or "
    "setting named here is for the operator: you cannot change it, but you may ask for it."
)
# The kernel does not tell us when it refuses a file. The program's own complaint is all there is.
_SYMPTOMS = (
    "Read-only file system",
    "Permission denied",
    "Operation not permitted",
    "Network is unreachable",
    "Temporary failure in name resolution",
    "Could not resolve host",
)


@dataclass(frozen=True)
class Reply:
    """The outcome of one tool call. `images` are PNG files."""

    text: str
    is_error: bool = False
    images: tuple[bytes, ...] = ()

    def __post_init__(self) -> None:
        # A file name that is not UTF-8 must not stop the reply from being sent as JSON.
        object.__setattr__(self, "text", self.text.encode(errors="backslashreplace").decode())


def refusal(*reasons: object) -> str:
    return "\n".join([*(f"Refused: {reason}" for reason in reasons), _POLICY])


def is_policy(denial: Denial) -> bool:
    """A program also fails to start for want of a mode bit or a #! line, which a model can mend."""
    return denial.reason.is_policy


def explanation(denials: Iterable[Denial], failed: bool, complaint: str) -> str:
    """What policy had to do with a run. Programs try many system calls in passing."""
    relevant = [denial for denial in denials if failed or denial.kind != "syscall"]
    if relevant:
        reasons = [shortened(printable(str(denial)), 500) for denial in relevant[:10]]
        return refusal(*reasons) if any(map(is_policy, relevant)) else f"Error: {reasons[0]}"
    symptom = next((symptom for symptom in _SYMPTOMS if failed and symptom in complaint), None)
    return f'"{symptom}" may be the sandbox\'s policy, which you cannot change.' if symptom else ""


def shortened(text: str, most: int, gap: bool = False) -> str:
    """Keep the start and the end. `gap` says that the middle has been cut once already."""
    if len(text) <= most:
        return f"{text}\n[the middle of this output was left out]" if gap else text
    mark = "\n[... the middle is left out ...]\n"
    half = max(most - len(mark), 2) // 2
    return text[:half] + mark + text[-half:]


def lines(*parts: str) -> str:
    return "\n".join(part.removesuffix("\n") for part in parts if part)
