"""What changes in a plan when the home lasts."""

from collections.abc import Iterator

from jail.plan.planner import Planner
from jail.plan.system import HOME
from jail.protocol.spec import Spec, Step, StepKind, made_in_home

# These would override the identity, hooks and signing that jail passes on in /etc/gitconfig. As
# links into /tmp they last as long as the jail, just as they do in a private home.
_GIT_LINKS = {
    f"{HOME}/.gitconfig": "/tmp/.gitconfig",
    f"{HOME}/.config/git/config": "/tmp/.gitconfig-xdg",
}


class HomePlanner(Planner):
    def add_files(self) -> None:
        self.draft.own_links |= _GIT_LINKS

    def adjust_spec(self, spec: Spec) -> Spec:
        return spec._replace(steps=tuple(_lasting(spec.steps)))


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
