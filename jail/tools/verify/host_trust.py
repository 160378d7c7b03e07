"""What verify may rely on when it acts with no jail: nothing that a jail could have written."""

import os
import tempfile

from jail.errors import SetupError
from jail.plan import programs, system
from jail.plan.plan import Plan
from jail.plan.rules import Access


class HostTrust:
    """As `programs.host_program`, but it also distrusts the trees of the jail under test."""

    def __init__(self, plan: Plan) -> None:
        self._draft = programs.outside_a_plan()
        if plan.profile.has_host_workspace:
            self._draft.tainted.append(plan.workspace)
        writable = (rule for rule in plan.rules.values() if rule.access == Access.WRITE)
        self._draft.tainted += (rule.origin for rule in writable if rule.origin)

    def program(self, name: str) -> str | None:
        """The system's own if there is one, since a jail sees that at the same path."""
        return self.system_program(name) or self._find(name, programs.trusted_path(self._draft))

    def system_program(self, name: str) -> str | None:
        return self._find(name, list(system.DEFAULT_PATH))

    def _find(self, name: str, directories: list[str]) -> str | None:
        for directory, _ in programs.which(self._draft, name, directories):
            return f"{directory}/{name}"
        return None

    def temporary_directory(self) -> str:
        """The controls run what is put there, so no running jail may be able to change it."""
        for candidate in (tempfile.gettempdir(), "/tmp", "/var/tmp"):
            found = self._draft.host.resolve(os.path.abspath(candidate))
            if found.is_dir and self._draft.is_trusted(found) and os.access(found.path, os.W_OK):
                return found.path
        raise SetupError(
            "verify needs a temporary directory that no jail could write; name one in TMPDIR"
        )
