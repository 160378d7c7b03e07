"""`files.tools`: the code of programs on the caller's PATH, without the settings beside it."""

from jail.features.toolchains.plan.installations import Installations
from jail.plan.planner import Planner


class ToolPlanner(Planner):
    def add_defaults(self) -> None:
        """A name that is not installed is no error: one profile serves many machines."""
        draft = self.draft
        for name in () if draft.other_root else draft.profile.tools:
            for directory in draft.host.search_path():
                program = draft.host.resolve(path := f"{directory}/{name}")
                if program.is_program and draft.accepts(program, path):
                    why = f"files.tools has {name}"
                    Installations(draft, why, draft.system_dirs).add_program(path)
                    break
