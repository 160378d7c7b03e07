"""The programs on the caller's PATH: their code, never their settings."""

import os
import re
import shlex
from collections.abc import Iterator

from jail.features.toolchains.plan import pnpm, version_managers
from jail.features.toolchains.plan.installations import PYTHON, Installations
from jail.plan import secrets
from jail.plan.draft import Draft
from jail.plan.host import Resolved
from jail.plan.planner import JailDraft, Planner
from jail.plan.rules import Rank, decide, within
from jail.protocol.spec import Spec

_WHY = "files.toolchains"
_VENVS = (".venv", "venv", "env", ".env")
_MOST_NAMES = 4096
_MOST_IN_SYSTEM = 1 << 16
_MOST_WARNINGS = 3
# What installers leave in a directory of programs.
_HARMLESS = ("env", "env.fish", "__pycache__")
# Of Debian's hundreds of alternatives, those that people point at an installation of their own.
_ALTERNATIVES = ("java", "javac", "python", "python3", "node", "go", "ruby", "gcc", "clang", "mvn")
_WINDOWS_DRIVE = re.compile(r"/mnt/[a-z]/")  # WSL puts these on PATH. Their programs cannot run.


class ToolchainPlanner(Planner):
    def add_defaults(self) -> None:
        self._programs = [] if self.draft.other_root else _add(self.draft)

    def adjust_spec(self, spec: Spec) -> Spec:
        if self.draft.any_program:
            self.draft.warnings += _substitutions(self.draft, self._programs)
        return spec


def _add(draft: JailDraft) -> list[str]:
    """Returns the programs that it went through, for `_substitutions`."""
    installations = Installations(draft, _WHY)
    venvs = [f"{draft.workspace}/{name}/bin" for name in _VENVS]
    trusted: dict[str, str] = {}
    for entry in dict.fromkeys(draft.host.search_path()):
        if _WINDOWS_DRIVE.match(entry) or not (directory := draft.host.resolve(entry)).is_dir:
            continue
        if draft.is_trusted(directory):
            installations.keep_links(directory)
            trusted.setdefault(directory.path, entry)
        else:
            venvs.append(entry)
            if not _is_granted(draft, directory.path):
                draft.accepts(directory, f"{entry}, on PATH,")
    version_managers.add(installations, list(trusted.values()))
    programs = [path for directory in trusted for path in _add_directory(installations, directory)]
    for name in venvs:
        _add_behind_venv(installations, draft.host.resolve(f"{name}/python"))
    pnpm.add(draft)
    return programs


def _is_granted(draft: Draft, path: str) -> bool:
    return any(rule.rank == Rank.READ and within(path, rule.path) for rule in draft.rules_in_place)


def _add_directory(installations: Installations, directory: str) -> list[str]:
    draft, host = installations.draft, installations.draft.host
    if directory.endswith("/bin"):
        installations.add_prefix(os.path.dirname(directory))
    if installations.is_offered(directory):
        names = list(_links_out(installations, directory))
    else:
        names = host.names(directory, _MOST_NAMES)
        if len(names) == _MOST_NAMES:
            draft.warnings.append(f"only {_MOST_NAMES} names in {directory}, on PATH, are used")
        elif all(_is_program_or_link(installations, directory, name) for name in names):
            installations.offer(directory)  # One mount, which is quicker than one for each.
            draft.not_in_home.add(directory)  # `go install` and pipx need theirs writable.
    programs = [f"{directory}/{name}" for name in names]
    for program in programs:
        installations.add_program(program)
    return programs


def _is_program_or_link(installations: Installations, directory: str, name: str) -> bool:
    found = installations.draft.host.resolve(f"{directory}/{name}")
    if name in _HARMLESS or found.links:
        return True
    return installations.is_code(found) and installations.draft.is_trusted(found)


def _links_out(installations: Installations, directory: str) -> Iterator[str]:
    """Judged by each link's text, since /usr/bin has too many to follow at each launch."""
    for name, text in installations.draft.host.links(directory).items():
        if text.startswith("/etc/alternatives/"):
            if name in _ALTERNATIVES:
                yield name
        elif "/" in text:
            target = os.path.normpath(os.path.join(directory, text))
            if not installations.is_offered(target):
                yield name


def _add_behind_venv(installations: Installations, python: Resolved) -> None:
    """The venv's link is hostile, so its target must prove to be a Python installation."""
    draft = installations.draft
    directory, name = os.path.split(python.path)
    prefix = os.path.dirname(directory)
    if not (python.is_program and PYTHON.fullmatch(name) and directory.endswith("/bin")):
        return
    if not draft.host.resolve(f"{prefix}/lib/{name}/os.py").is_file:
        return
    if _is_granted(draft, prefix) and draft.is_tainted(python.path):
        return
    if not draft.accepts(python._replace(links=()), python.path):
        return
    if any(within(prefix, draft.host.resolve(place).path) for place in secrets.locations(draft)):
        return
    parts = f"bin/{name} lib/{name}" if installations.is_shared(prefix) else "bin lib lib64 include"
    installations.offer_parts(prefix, parts)
    draft.links.update(link for link in python.links if not draft.is_tainted(link[0]))


def _substitutions(draft: JailDraft, programs: list[str]) -> list[str]:
    """Warnings of names that run one program on the host and another in the jail."""
    host, path = draft.host, draft.search_path

    def is_visible(found: Resolved) -> bool:
        rule = decide(draft.settled, found.path)
        return draft.is_workspace_or_writable(found.path) or bool(rule and rule.from_host)

    def candidates(directories: list[str], name: str) -> Iterator[Resolved]:
        found = (host.resolve(f"{directory}/{name}") for directory in directories)
        return (program for program in found if program.is_program)

    entries = (host.variable("PATH") or "").split(":")
    outside = [os.path.join(draft.workspace, entry) for entry in entries if entry]
    outside = [entry for entry in outside if not _WINDOWS_DRIVE.match(entry)]
    names = {os.path.basename(p) for p in programs if not is_visible(host.resolve(p))}
    for entry in outside:
        # `accepts` has already warned of a directory that an earlier jail could write.
        if os.path.normpath(entry) not in path and not draft.earlier_tree(host.resolve(entry)):
            names.update(host.names(entry, _MOST_NAMES))
    if names:
        names &= {name for entry in path for name in host.names(entry, _MOST_IN_SYSTEM)}
    warnings = []
    for name in sorted(names):
        wanted = next(candidates(outside, name), None)
        used = next(filter(is_visible, candidates(path, name)), None)
        if wanted and used and wanted.path != used.path:
            ask_why = f"`jail why read {shlex.quote(wanted.path)}` says why"
            advice = "run it by its path" if is_visible(wanted) else ask_why
            warnings.append(f"{name} is {used.path} in the jail, not {wanted.path}; {advice}")
    if len(warnings) > _MOST_WARNINGS:
        warnings[_MOST_WARNINGS:] = [f"{len(warnings) - _MOST_WARNINGS} more programs differ"]
    return warnings
