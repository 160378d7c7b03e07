"""Host paths that jail reads or writes for the user, at names that a jail may have prepared."""

import os

from jail.errors import JailError
from jail.plan import grants, programs
from jail.plan.draft import Draft
from jail.plan.host import Resolved
from jail.plan.rules import within


def resolve(given: str, doing: str, workspace: str | None = None) -> tuple[Resolved, Draft]:
    """Where `given` leads. Raises if that is through a planted link, or into jail's own state."""
    draft = programs.outside_a_plan()
    host = draft.host
    if workspace is not None:
        draft.tainted.append(host.resolve(workspace).path)
    found = host.resolve(given if os.path.isabs(given) else os.path.join(os.getcwd(), given))
    grants.refuse_planted(draft, found, given)
    if any(within(found.path, host.resolve(state).path) for state in host.state_dirs):
        raise JailError(f"refusing to {doing} {found.path}: it is jail's own state")
    return found, draft
