"""The findings of `verify`, and the forms in which they are shown."""

import collections
from dataclasses import asdict, dataclass
from typing import Any, Literal

from jail.text import printable

Verdict = Literal["held", "breached", "granted", "inconclusive"]


@dataclass(frozen=True, kw_only=True)
class Check:
    """One forbidden action: what happened in the jail, and in the control without it."""

    id: str
    verdict: Verdict
    layer: str
    promise: int
    action: str
    detail: str
    control: str

    @property
    def ok(self) -> bool:
        return self.verdict in ("held", "granted")

    def __str__(self) -> str:
        why = "" if self.ok else f": {self.detail} (control: {self.control})"
        columns = f"{self.verdict:<13}{self.id:<28}{self.layer:<13}{self.promise:>2}"
        return printable(f"{columns}  {self.action}{why}")


@dataclass(frozen=True, kw_only=True)
class Report:
    """True if nothing was breached or inconclusive, so ``assert report, str(report)`` works."""

    profile: str
    workspace: str
    checks: tuple[Check, ...]
    warnings: tuple[str, ...]
    worst_case: tuple[str, ...]
    enforced: dict[str, str]

    @property
    def failures(self) -> tuple[Check, ...]:
        return tuple(check for check in self.checks if not check.ok)

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        counts = collections.Counter[str](check.verdict for check in self.checks)
        tally = (f"{counts[v]} {v}" for v in ("held", "granted", "breached", "inconclusive"))
        return "\n".join(
            [*map(str, self.failures), f"{len(self.checks)} checks: {', '.join(tally)}"]
        )

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self), "checks": [asdict(check) for check in self.checks]}

    def to_junit(self) -> str:
        from xml.etree import ElementTree as xml

        problems = {"breached": "failure", "inconclusive": "error"}
        counts = {
            f"{tag}s": str(sum(c.verdict == v for c in self.checks)) for v, tag in problems.items()
        }
        name = printable(f"jail verify {self.profile}")
        suite = xml.Element("testsuite", counts, name=name, tests=str(len(self.checks)))
        for check in self.checks:
            case = xml.SubElement(
                suite, "testcase", name=check.id, classname=f"promise{check.promise}"
            )
            xml.SubElement(case, "system-out").text = str(check)
            if not check.ok:
                xml.SubElement(case, problems[check.verdict], message=printable(check.detail))
        return xml.tostring(suite, encoding="unicode") + "\n"
