"""The interpreters of the virtual environments that a jail could have written.

Their links are hostile. So they only choose among the interpreters that a Python manager keeps,
and earn no package that the user has added to one.
"""

import os
import shlex
from collections.abc import Iterable

from jail.features.toolchains.plan import kinds
from jail.features.toolchains.plan.installations import Installations
from jail.plan import secrets, walk
from jail.plan.draft import Draft
from jail.plan.host import Resolved
from jail.plan.planner import JailDraft
from jail.plan.rules import Access, Rank, within

_USUAL_NAMES = (".venv", "venv", "env", ".env")
_MOST = 256
_MOST_WARNINGS = 3
# The directories that hold a manager's interpreters: below a variable's value, and by default.
_MOVED_STORES = """
UV_PYTHON_INSTALL_DIR/ PYENV_ROOT/versions ASDF_DATA_DIR/installs/python RYE_HOME/py
MISE_DATA_DIR/installs/python
"""
_STORES_IN_HOME = ".pyenv/versions .asdf/installs/python .rye/py"
_STORES_IN_DATA = "uv/python mise/installs/python pdm/python pypoetry/python"


class Venvs:
    def __init__(self, installations: Installations) -> None:
        self._installations = installations
        self._draft, self._host = installations.draft, installations.draft.host
        self._warnings: list[str] = []

    def add(self, directories: Iterable[str]) -> None:
        """Call after all else that may offer an interpreter."""
        venvs = list(dict.fromkeys(directories))
        if len(venvs) > _MOST:
            self._warnings.append(f"only {_MOST} virtual environments get their interpreters")
        for venv in venvs[:_MOST]:
            python = self._interpreter(venv)
            if not python.is_program or self._draft.is_workspace_or_writable(python.path):
                continue
            if self._is_given(python.path) or self._add_managed(python.path):
                links = (link for link in python.links if not self._draft.is_tainted(link[0]))
                self._installations.keep_links(python._replace(links=tuple(links)))
            elif self._installations.is_python(python.path):
                self._keep_safe(venv, python.path)
        self._draft.warnings += self._warnings[:_MOST_WARNINGS]

    def _interpreter(self, venv: str) -> Resolved:
        python = self._host.resolve(f"{venv}/bin/python")
        if python.is_program and within(python.path, self._host.resolve(venv).path):  # A copy.
            for line in os.fsdecode(self._host.read(f"{venv}/pyvenv.cfg")).splitlines():
                key, _, home = (part.strip() for part in line.partition("="))
                if key == "home" and home.startswith("/") and "\0" not in home:
                    return self._host.resolve(f"{home}/python3")
        return python

    def _is_given(self, path: str) -> bool:
        rules = (r for r in self._draft.rules_in_place if r.access in (Access.READ, Access.WRITE))
        return any(rule.origin and within(path, rule.path) for rule in rules)

    def _add_managed(self, python: str) -> bool:
        installations, draft, host = self._installations, self._draft, self._host
        directory, name = os.path.split(python)
        prefix = os.path.dirname(directory)
        is_managed = os.path.dirname(prefix) in _stores(draft) or kinds.is_add_on(host, prefix)
        if not (is_managed and installations.is_python(python)):
            return False
        if any(within(prefix, host.resolve(place).path) for place in secrets.locations(draft)):
            return False
        if not draft.accepts(host.resolve(python), python):
            return False
        installations.offer_parts(prefix, f"bin/{name} lib lib64 include")
        for alias in host.links(directory):  # Tools look for the name that made the environment.
            if (found := host.resolve(f"{directory}/{alias}")).path == python:
                installations.keep_links(found)
        packages = f"{prefix}/lib/{name}/site-packages"
        draft.restrict(packages, Access.HIDE, "an interpreter's own packages", Rank.SAFEGUARD)
        return True

    def _keep_safe(self, venv: str, python: str) -> None:
        """uv deletes an environment whose interpreter it cannot find."""
        found = self._host.resolve(venv)
        if not self._draft.is_workspace_or_writable(found.path):
            return
        if found.path != self._draft.workspace:
            why = "the jail lacks this virtual environment's interpreter"
            self._draft.restrict(found.path, Access.PROTECT, why, Rank.SAFEGUARD)
        prefix = os.path.dirname(os.path.dirname(python))
        is_shared = self._installations.is_shared(prefix)
        paths = [python, f"{prefix}/lib/{os.path.basename(python)}"] if is_shared else [prefix]
        options = shlex.join(word for path in paths for word in ("--read", path))
        self._warnings.append(
            f"the jail cannot use or change {venv}, as it lacks {python}; "
            f"if you made that environment, grant its interpreter with {options}"
        )


def in_workspace(draft: JailDraft) -> list[str]:
    if not draft.profile.has_host_workspace:
        return []
    host = draft.host
    found = walk.found_for_plan(
        host, draft.workspace, lambda each: each.virtual_environments, since=draft.began
    )
    usual = (f"{draft.workspace}/{name}" for name in _USUAL_NAMES)  # One of these can be a link.
    return [*usual, *found]


def _stores(draft: Draft) -> set[str]:
    host = draft.host
    data = host.variable("XDG_DATA_HOME") or f"{host.home}/.local/share"
    stores = [f"{host.home}/{name}" for name in _STORES_IN_HOME.split()]
    stores += (f"{data}/{name}" for name in _STORES_IN_DATA.split())
    for name, _, below in (entry.partition("/") for entry in _MOVED_STORES.split()):
        stores += [f"{root}/{below}"] if (root := host.variable(name)) else []
    found = map(host.resolve, filter(os.path.isabs, stores))
    return {store.path for store in found if draft.planted_link(store) is None}
