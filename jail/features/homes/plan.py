"""What changes in a plan when the home lasts."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from jail.features.git.plan import linked
from jail.features.git.storage import layout, notes
from jail.linux import inodes
from jail.plan.plan import Plan
from jail.plan.planner import Planner
from jail.plan.system import HOME
from jail.protocol.spec import Spec, Step, StepKind, made_in_home

# These would override the identity, hooks and signing that jail passes on in /etc/gitconfig. As
# links into /tmp they last as long as the jail, just as they do in a private home.
_GIT_LINKS = {
    f"{HOME}/.gitconfig": "/tmp/.gitconfig",
    f"{HOME}/.config/git/config": "/tmp/.gitconfig-xdg",
}


class Worktree(NamedTuple):
    """The workspace is a linked worktree, which the user tied to its repository."""

    git_dir: str

    def project(self, workspace: str) -> str:
        """The directory whose home it shares: the main work tree, or the bare repository.

        Git makes `commondir` after a worktree's directory. So a younger directory has only taken
        the path of a deleted worktree, and gets no share. Ask at each launch, as plans are kept.
        """
        if _born(workspace) > _born(f"{self.git_dir}/commondir"):
            return workspace
        return layout.common_dir_of(self.git_dir).removesuffix("/.git")


def _born(path: str) -> tuple[int, ...]:
    """Empty where the filesystem keeps no such time, or the file is missing."""
    time = inodes.birth(path).partition("-")[2] if os.path.exists(path) else ""
    return tuple(int(part) for part in time.split(".") if part)


class HomePlanner(Planner):
    def add_files(self) -> None:
        self.draft.own_links |= _GIT_LINKS

    def adjust_spec(self, spec: Spec) -> Spec:
        return spec._replace(steps=tuple(_lasting(spec.steps)))

    def conclude(self, plan: Plan) -> None:
        """Git's planner asks for its note only if no jail could have tied the two together."""
        draft = self.draft
        named = linked.git_dir_of(draft, draft.workspace)
        if named and layout.common_dir_of(named.path) != named.path:
            note = notes.pointer_note(draft.host, f"{draft.workspace}/.git", named.path)
            if note in draft.notes:
                plan.facts.add(Worktree(named.path))


def _lasting(steps: tuple[Step, ...]) -> Iterator[Step]:
    """The steps, with the stored home in place of the private one."""
    steps = tuple(
        step._replace(kind=StepKind.HOME) if step[:2] == (StepKind.PRIVATE, HOME) else step
        for step in steps
    )
    in_home = set(made_in_home(steps))
    for number, step in enumerate(steps):
        if number in in_home and step.is_generated_file:  # Mounted, as it is for this jail alone.
            yield Step(StepKind.FILE, step.target)
            yield step._replace(kind=StepKind.BLANK)
        else:
            yield step
