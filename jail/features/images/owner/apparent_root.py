"""Whether an apparent root may hold CAP_DAC_OVERRIDE.

The kernel applies it to each file that has the user's uid and gid, in the image or not. In a
writable grant that adds nothing, since an owner may chmod. In a read-only one it would open what
the user has closed to themselves. So the jail gets it only if those grants hold no such file.
"""

import contextlib
import os
import shlex
import stat
from collections.abc import Iterator

from jail.owner.part import Opening, Part
from jail.plan.plan import Plan
from jail.plan.rules import Access, Rank
from jail.protocol.spec import Supplied

MOST_ENTRIES = 100_000
_CONSEQUENCE = (
    "so root in this jail must obey modes like any owner, and dpkg cannot install a read-only file"
)


class ApparentRoot(Part):
    def __init__(self, opening: Opening) -> None:
        self._objection = objection(opening.plan)
        if self._objection:
            opening.warn(self._objection)

    def supply(self, supplied: Supplied) -> Supplied:
        return supplied._replace(overrides_modes=self._objection is None)


def objection(plan: Plan) -> str | None:
    """A warning that says why the capability is withheld, if it is."""
    owner = os.getuid(), os.getgid()
    for count, (path, found) in enumerate(_read_only_files(plan)):
        if count == MOST_ENTRIES:
            return (
                f"the read-only grants have more than {MOST_ENTRIES} files, too many to check for "
                f"modes that root would override, {_CONSEQUENCE}; grant less"
            )
        if (found.st_uid, found.st_gid) == owner and _is_closed(found.st_mode):
            return (
                f"the mode of {path} closes it to you, {_CONSEQUENCE}; "
                f"leave that file out with --hide {shlex.quote(path)}"
            )
    return None


def _is_closed(mode: int) -> bool:
    if stat.S_ISDIR(mode):
        needed = stat.S_IRUSR | stat.S_IXUSR
    elif stat.S_ISREG(mode):
        needed = stat.S_IRUSR
    else:  # A read-only mount does not stop a write to a FIFO, socket or device.
        needed = stat.S_IRUSR | stat.S_IWUSR
    return mode & needed != needed


def _read_only_files(plan: Plan) -> Iterator[tuple[str, os.stat_result]]:
    """By their paths on the host. What has a rule of its own is looked at under that rule."""
    for rule in plan.rules.values():
        if rule.access not in (Access.READ, Access.DEVICE) or not rule.from_host:
            continue
        if rule.rank == Rank.SYSTEM and rule.path.startswith("/sys/"):  # It ignores capabilities.
            continue
        pending = [rule.path]
        while pending:
            on_host = rule.host_path(inside := pending.pop())
            with contextlib.suppress(OSError):  # Gone, or closed by another owner's mode.
                yield on_host, (found := os.lstat(on_host))
                if stat.S_ISDIR(found.st_mode):
                    paths = (f"{inside}/{name}" for name in os.listdir(on_host))
                    pending += (path for path in paths if path not in plan.rules)
