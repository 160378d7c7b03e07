"""The programs on the caller's PATH: their code, never their settings."""

import os
from collections.abc import Iterator

from jail.features.toolchains.plan import pnpm, pre_commit, substitutes, venvs, version_managers
from jail.features.toolchains.plan.installations import Installations
from jail.plan import editor
from jail.plan.draft import Draft
from jail.plan.planner import Planner
from jail.plan.rules import Rank, within
from jail.protocol.spec import Spec

_WHY = "files.toolchains"
_MOST_NAMES = 4096
# What installers leave in a directory of programs.
_HARMLESS = ("env", "env.fish", "__pycache__")
# Of Debian's hundreds of alternatives, those that people point at an installation of their own.
_ALTERNATIVES = ("java", "javac", "python", "python3", "node", "go", "ruby", "gcc", "clang", "mvn")


class ToolchainPlanner(Planner):
    def add_defaults(self) -> None:
        if self.draft.other_root:
            return
        draft, installations = self.draft, Installations(self.draft, _WHY)
        trusted, untrusted = _search_path(installations)
        version_managers.add(installations, list(trusted.values()))
        self._programs = [path for each in trusted for path in _add_directory(installations, each)]
        for _, _, program in editor.chosen(draft.host) if draft.any_program else ():
            if not draft.is_tainted(program):
                installations.add_program(program)
        pnpm.add(draft)
        pre_commit.add(installations)
        found = venvs.in_workspace(draft)
        venvs.Venvs(installations).add([*map(os.path.dirname, untrusted), *found])

    def adjust_spec(self, spec: Spec) -> Spec:
        if self.draft.other_root or not self.draft.any_program:
            return spec
        return spec._replace(steps=(*spec.steps, *substitutes.refuse(self.draft, self._programs)))


def _search_path(installations: Installations) -> tuple[dict[str, str], list[str]]:
    """The entries of PATH that no jail could write, by their real paths; and the others."""
    draft = installations.draft
    trusted, untrusted = dict[str, str](), list[str]()
    for entry in dict.fromkeys(draft.host.search_path()):
        if substitutes.is_of_windows(entry) or not (directory := draft.host.resolve(entry)).is_dir:
            continue
        if draft.is_trusted(directory):
            installations.keep_links(directory)
            trusted.setdefault(directory.path, entry)
        else:
            untrusted.append(entry)
            if not _is_granted(draft, directory.path):
                draft.accepts(directory, f"{entry}, on PATH,")
    return trusted, untrusted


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
