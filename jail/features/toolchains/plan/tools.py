"""`files.tools`: the code of programs on the caller's PATH, without the settings beside it."""

from jail.features.toolchains.plan.installations import Installations
from jail.plan import programs
from jail.plan.planner import Planner


class ToolPlanner(Planner):
    def add_defaults(self) -> None:
        """A name that is not installed is no error: one profile serves many machines."""
        draft = self.draft
        for name in () if draft.other_root else draft.profile.tools:
            for directory, _ in programs.which(draft, name, draft.host.search_path()):
                Installations(draft, f"files.tools has {name}").add_program(f"{directory}/{name}")
                break
