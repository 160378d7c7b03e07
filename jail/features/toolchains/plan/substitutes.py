"""Names that would run one program on the host and another in the jail.

Each gets a stand-in at the front of the jail's PATH, which says why and fails.
"""

import os
import re
import shlex
from collections.abc import Iterator

from jail.plan import untrusted
from jail.plan.host import Resolved
from jail.plan.planner import JailDraft
from jail.plan.rules import Rank, decide
from jail.protocol.spec import Allow, Step, StepKind
from jail.text import printable

_DIRECTORY, _SCRIPT = "/etc/jail-left-out", "/etc/jail-left-out.sh"
_MOST_NAMES = 1 << 16
_MOST_WARNINGS = 3


def is_of_windows(entry: str) -> bool:
    """WSL puts these on PATH. Their programs cannot run."""
    return entry.startswith("/mnt/") and bool(re.match(r"/mnt/[a-z]/", entry))


def refuse(draft: JailDraft, programs: list[str]) -> list[Step]:
    """The steps that make the stand-ins. `programs` are those in PATH's trusted directories."""
    messages, warnings = dict[str, str](), list[str]()
    for name, wanted, used in _differing(draft, programs):
        if tree := draft.earlier_tree(wanted):  # `accepts` has warned of it.
            messages[name] = f"{wanted.path} is not used: {untrusted.reason(tree)}"
            continue
        ask_why = f"`jail why read {shlex.quote(wanted.path)}` says why"
        rule = decide(draft.settled, wanted.path)
        if _is_visible(draft, wanted):
            warnings.append(f"{name} is {used} in the jail, not {wanted.path}; run it by its path")
        elif rule and rule.rank == Rank.HIDE:  # The user has asked for the next one.
            warnings.append(f"{name} is {used} in the jail, not {wanted.path}; {ask_why}")
        else:
            messages[name] = f"the jail does not have {wanted.path}; {ask_why}"
    if len(warnings) > _MOST_WARNINGS:
        warnings[_MOST_WARNINGS:] = [f"{len(warnings) - _MOST_WARNINGS} more programs differ"]
    draft.warnings += warnings
    if not messages:
        return []
    draft.search_path.insert(0, _DIRECTORY)
    return [
        Step(StepKind.FILE, _SCRIPT),
        Step(StepKind.BLANK, _SCRIPT, _script(messages), Allow.EXECUTE),
        Step(StepKind.DIRECTORY, _DIRECTORY),
        *(Step(StepKind.LINK, f"{_DIRECTORY}/{name}", _SCRIPT) for name in messages),
    ]


def _script(messages: dict[str, str]) -> str:
    cases = (
        f"{shlex.quote(name)}) why={shlex.quote(printable(message))};;\n"
        for name, message in messages.items()
    )
    report = "printf 'jail: %s\\n' \"$why\" >&2\nexit 126\n"
    return "#!/bin/sh\ncase ${0##*/} in\n" + "".join(cases) + "esac\n" + report


def _is_visible(draft: JailDraft, found: Resolved) -> bool:
    rule = decide(draft.settled, found.path)
    return draft.is_workspace_or_writable(found.path) or bool(rule and rule.from_host)


def _differing(draft: JailDraft, programs: list[str]) -> Iterator[tuple[str, Resolved, str]]:
    """Each name, the host's program, and the path of the one that the jail would run."""
    host = draft.host

    def directories(entries: list[str]) -> list[str]:
        kept = (entry for entry in entries if entry and not is_of_windows(entry))
        return [os.path.normpath(os.path.join(draft.workspace, entry)) for entry in kept]

    def candidates(path: list[str], name: str) -> Iterator[Resolved]:
        found = (host.resolve(f"{directory}/{name}") for directory in path)
        return (program for program in found if program.is_program)

    outside = directories((host.variable("PATH") or "").split(":"))
    inside = directories(draft.search_path)
    names = {os.path.basename(p) for p in programs if not _is_visible(draft, host.resolve(p))}
    for entry in outside:
        # With `--read`, a jail has an untrusted directory, but not what the links there lead to.
        if entry not in inside or draft.earlier_tree(host.resolve(entry)):
            names.update(host.names(entry, _MOST_NAMES))
    if names:
        names &= {name for entry in inside for name in host.names(entry, _MOST_NAMES)}
    for name in sorted(names):
        wanted = next(candidates(outside, name), None)
        used = next((each for each in candidates(inside, name) if _is_visible(draft, each)), None)
        if wanted and used and wanted.path != used.path:
            yield name, wanted, used.path
