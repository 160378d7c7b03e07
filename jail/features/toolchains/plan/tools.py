"""`files.tools`: the code of programs on the caller's PATH, without the settings beside it."""

from jail.features.toolchains.plan.installations import Installations
from jail.plan.draft import Draft


def add(draft: Draft, names: tuple[str, ...], system_dirs: list[str]) -> None:
    """A name that is not installed is no error: one profile serves many machines."""
    for name in names:
        for directory in draft.host.search_path():
            path = f"{directory}/{name}"
            program = draft.host.resolve(path)
            if program.is_program and draft.accepts(program, path):
                Installations(draft, f"files.tools has {name}", system_dirs).add_program(path)
                break
