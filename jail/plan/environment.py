"""The variables that every command of a jail starts with."""

import os
import stat

from jail.plan import programs, system
from jail.plan.planner import JailDraft
from jail.plan.rules import decide


def search_path(draft: JailDraft, allowed: programs.Allowed) -> list[str]:
    """The caller's PATH, less what the jail cannot see or, under an allowlist, must not trust."""
    if not draft.any_program:
        system_first = [e for e in system.DEFAULT_PATH if stat.S_ISDIR(draft.host.resolve(e).mode)]
        return list(dict.fromkeys([*allowed.directories, *system_first]))
    holders = {os.path.dirname(path) for path in (*draft.settled, *draft.links)}
    entries = []
    for entry in dict.fromkeys([*draft.host.search_path(), *system.DEFAULT_PATH]):
        found = draft.host.resolve(entry)
        rule = decide(draft.settled, found.path)
        if found.is_dir and ((rule and rule.from_host) or found.path in holders):
            entries.append(entry)
    return entries


def granted(draft: JailDraft) -> dict[str, str]:
    """Those that the profile keeps or sets."""
    kept = {name: draft.host.variable(name) for name in draft.profile.env_keep}
    present = {name: value for name, value in kept.items() if value is not None}
    return present | dict(draft.profile.env_set)


def variables(draft: JailDraft) -> dict[str, str]:
    env = {
        "PATH": ":".join(draft.search_path),
        "HOME": system.HOME,
        "USER": draft.who.name,
        "LOGNAME": draft.who.name,
        "LANG": "C.UTF-8",
        "TMPDIR": "/tmp",
    }
    given = draft.root_variables | granted(draft)
    env |= draft.variables | given
    for name, words in draft.options.items():  # jail's own words come first, as the last one wins.
        env[name] = " ".join([*words, given.get(name, "")]).rstrip()
        if given.get(name) == "":  # It unsets the variable: a JVM would announce even that.
            del env[name]
    return env | {name: value for name, value in draft.fixed_variables.items() if value}
