"""Settings by which git in a jail refuses the commands that need a file which the jail lacks."""

import os
import shlex
from collections.abc import Iterable

from jail.features.git.storage.needed_files import ABSOLUTE, FILES, HOOKS, Needed, home_of_hooks
from jail.features.git.storage.refusing import refusing
from jail.features.git.storage.settings import Settings
from jail.plan import system, untrusted
from jail.plan.host import Host
from jail.plan.plan import Plan
from jail.plan.rules import moved


def for_lacking(plan: Plan, needed: Iterable[Needed]) -> Settings:
    """Each command names every fix that it needs, so that one more run is enough."""
    lines: dict[str, dict[str, str]] = {}
    for each in needed:
        if fix := _fix(plan, each):
            file = FILES.get(each.name)
            what = file.what if file else f"your {each.name} hook"
            for command in (file.commands if file else HOOKS[each.name]).split():
                own = lines.setdefault(command, {})
                own.setdefault(fix, f"jail: {what} is not in the jail; {fix}\n")
    always = lines.get("any", {})
    return refusing({command: "".join((own | always).values()) for command, own in lines.items()})


def _fix(plan: Plan, needed: Needed) -> str | None:
    """None if the jail has it, or sees that the host lacks it too."""
    from jail.plan import verdicts  # Most launches need no file, and this loads much.

    path, mode = verdicts.follow(plan, _as_looked_up(plan, needed))
    is_same_place = verdicts.on_host(plan, path) == needed.on_host.path
    if (mode or is_same_place) and not needed.is_left_out:
        return None
    path = moved(path, system.HOME, plan.host.home)
    host = Host()
    found, record = host.resolve(path), untrusted.Record(host)
    is_elsewhere_in_jail = not found.links and plan.places_of(found.path)  # As with `mount_at`.
    if needed.is_left_out or found.path != needed.on_host.path or is_elsewhere_in_jail:
        return "put it in the work tree, and have the setting name it by a relative path"
    if tree := next(filter(None, (record.tree_of(link) for link, _ in found.links)), None):
        return untrusted.reason(tree)
    if needed.name in HOOKS:  # A hook may load its neighbours.
        directory = os.path.dirname(os.path.join(needed.start, os.path.expanduser(needed.written)))
        if host.resolve(os.path.dirname(path)).path == host.resolve(directory).path:
            path = home_of_hooks(os.path.dirname(path))
    return f"add --read {shlex.quote(path)}"


def _as_looked_up(plan: Plan, needed: Needed) -> str:
    if needed.written.startswith("~/"):
        return plan.env.get("HOME", system.HOME) + needed.written[1:]
    if needed.written.startswith(ABSOLUTE):
        return os.path.expanduser(needed.written)
    return f"{next(iter(plan.places_of(needed.start)), needed.start)}/{needed.written}"
