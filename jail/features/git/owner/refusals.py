"""Settings by which git in a jail refuses the commands that need a file which the jail lacks."""

import os
import shlex
from collections.abc import Iterable

from jail.features.git.storage.needed_files import ABSOLUTE, FILES, HOOKS, Needed
from jail.features.git.storage.settings import Settings
from jail.plan import system, untrusted, verdicts
from jail.plan.host import Host
from jail.plan.plan import Plan
from jail.plan.rules import places_of, within

_FILE_KINDS = {"core.excludesfile": "an ignore file", "core.attributesfile": "an attributes file"}
# Only that command reads the setting. It ends at a value that is no boolean, and prints the value.
_READ_BY = {
    "add": "add.ignoreerrors",
    "checkout": "checkout.guess",
    "clean": "clean.requireforce",
    "commit": "commit.status",
    "merge": "merge.defaulttoupstream",
    "push": "push.followtags",
    "rebase": "rebase.autosquash",
}


def for_lacking(plan: Plan, needed: Iterable[Needed]) -> Settings:
    """Each command names every fix that it needs, so that one more run is enough."""
    problems: dict[str, dict[str, str]] = {}
    for each in needed:
        if fix := _fix(plan, each):
            what = _FILE_KINDS.get(each.name, f"your {each.name} hook")
            for command in (HOOKS | FILES)[each.name].split():
                line = f"jail: {what} is not in the jail; {fix}\n"
                problems.setdefault(command, {}).setdefault(fix, line)
    return [(_READ_BY[command], "".join(problems[command].values())) for command in problems]


def _fix(plan: Plan, needed: Needed) -> str | None:
    """None if the jail has it."""
    path, mode = verdicts.follow(plan, _as_looked_up(plan, needed))
    if mode and not needed.is_left_out:
        return None
    if within(path, system.HOME):
        path = plan.host.home + path.removeprefix(system.HOME)
    host = Host()
    found, record = host.resolve(path), untrusted.Record(host)
    is_seen = places_of(plan.rules, found.path, plan.workspace, plan.spec.cwd)
    if needed.is_left_out or found.path != needed.on_host.path or (is_seen and not found.links):
        return "put it in the work tree, and have the setting name it by a relative path"
    if tree := next(filter(None, (record.tree_of(link) for link, _ in found.links)), None):
        return untrusted.reason(tree)
    if needed.name in HOOKS:  # A hook may load its neighbours.
        directory = os.path.dirname(os.path.join(needed.start, os.path.expanduser(needed.written)))
        if host.resolve(os.path.dirname(path)).path == host.resolve(directory).path:
            path = os.path.dirname(path)
    return f"add --read {shlex.quote(path)}"


def _as_looked_up(plan: Plan, needed: Needed) -> str:
    if needed.written.startswith("~/"):
        return plan.env.get("HOME", system.HOME) + needed.written[1:]
    if needed.written.startswith(ABSOLUTE):
        return os.path.expanduser(needed.written)
    starts = places_of(plan.rules, needed.start, plan.workspace, plan.spec.cwd)
    return f"{next(iter(starts), needed.start)}/{needed.written}"
