"""`files.tools`: the code of programs on the caller's PATH, without the settings beside it."""

import os

from jail.plan.draft import Draft
from jail.plan.rules import Access, Rank, ancestors


def add(draft: Draft, names: tuple[str, ...]) -> None:
    """A name that is not installed is no error: one profile serves many machines."""
    for name in names:
        for directory in draft.host.search_path():
            program = draft.host.resolve(f"{directory}/{name}")
            if program.is_program and draft.accepts(program, f"{directory}/{name}"):
                why = f"files.tools has {name}"
                draft.offer(f"{directory}/{name}", why)
                _add_package(draft, program.path, why)
                draft.links.update(program.links)
                break


def _add_package(draft: Draft, program: str, why: str) -> None:
    modules = [path for path in ancestors(program) if path.endswith("/node_modules")]
    if modules:  # All of it, since a package's dependencies can lie beside it.
        draft.offer(modules[-1], why)
        return
    # Codex's installer puts each release inside ~/.codex, where `offer` does not reach.
    release = draft.host.resolve(os.path.dirname(os.path.dirname(program)))
    if release.path.startswith(f"{draft.host.home}/.codex/packages/"):
        draft.grant(release, Access.READ, why, Rank.SAFEGUARD)
