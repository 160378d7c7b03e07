"""sandbox-runtime's four path lists as file rules.

There, reading and writing are decided apart, and denyWrite wins at any depth. Here the deepest rule
decides both. So each listed path gets the one rule that gives it the access it had there.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jail.plan.rules import within
from jail.policy import patterns
from jail.tools.importing import srt_globs

LISTS = ("denyRead", "allowRead", "allowWrite", "denyWrite")

# What sandbox-runtime keeps read-only unasked. jail does the same for git's hooks and settings.
ALWAYS_PROTECTED = (
    *(".bashrc", ".bash_profile", ".zshrc", ".zprofile", ".profile", ".gitconfig", ".gitmodules"),
    *(".ripgreprc", ".mcp.json", ".vscode", ".idea", ".claude/commands", ".claude/agents"),
)


class PathSetting(NamedTuple):
    key: str
    given: str  # As the profile will spell it, so that it stays portable.
    place: str  # On this host, links followed: only for comparing with the others.
    linked: bool

    def __str__(self) -> str:
        return f"{self.given} in {self.key}"


def _covering(entries: Iterable[PathSetting], place: str) -> PathSetting | None:
    """The deepest entry at or above `place`."""
    above = (entry for entry in entries if within(place, entry.place))
    return max(above, key=lambda entry: len(entry.place), default=None)


def _home() -> str:
    return os.path.realpath(os.path.expanduser("~"))


def _entries(
    key: str, paths: Iterable[str], workspace: str, notes: list[str]
) -> Iterator[PathSetting]:
    for path in paths:
        given = srt_globs.trimmed(path)
        if srt_globs.is_glob(path):
            if key.startswith("filesystem.allow"):
                notes.append(f"ignored {path} in {key}: a grant takes no patterns; name each path")
            continue
        if given == "~" or given.startswith("~/"):
            named = _home() + given[1:]
        else:  # There, ~name and !name are ordinary names.
            named = os.path.join(workspace, given)
            given = f"./{given}" if given.startswith(("~", "!")) else given
        place = os.path.realpath(named)
        yield PathSetting(key, given, place, place != os.path.normpath(named))


class _Policy(NamedTuple):
    """What sandbox-runtime allows at a place, on Linux."""

    hidden: list[PathSetting]
    readable: list[PathSetting]
    writable: list[PathSetting]
    protected: list[PathSetting]

    def access(self, place: str) -> str:
        hide = _covering(self.hidden, place)

        def reaches(grants: list[PathSetting]) -> bool:
            grant = _covering(grants, place)
            return grant is not None and (hide is None or len(grant.place) > len(hide.place))

        if reaches(self.writable):
            return "read" if _covering(self.protected, place) else "write"
        return "read" if hide is None or reaches(self.readable) else "none"


def translate(
    lists: Mapping[str, Sequence[str]],
    secrets: Mapping[str, Sequence[str]],
    workspace: str,
    notes: list[str],
) -> dict[str, Any]:
    """Dotted profile keys. `secrets`, by their key, are hidden whatever else is listed."""
    workspace = os.path.realpath(workspace)
    hidden, readable, writable, protected = (
        list(_entries(f"filesystem.{name}", lists[name], workspace, notes)) for name in LISTS
    )
    sealed = [e for key in secrets for e in _entries(key, secrets[key], workspace, notes)]
    sealed_globs = [
        glob for key in secrets for glob in srt_globs.denials(key, secrets[key], workspace, notes)
    ]
    hidden_globs, protected_globs = (
        list(srt_globs.denials(f"filesystem.{name}", lists[name], workspace, notes))
        for name in ("denyRead", "denyWrite")
    )
    granted = [workspace, *(entry.place for entry in readable + writable)]
    hidden += _matches(hidden_globs, granted, workspace)
    protected += _matches(protected_globs, granted, workspace)
    sealed += _matches(sealed_globs, granted, workspace)
    readable, writable = (list(_honoured(each, sealed, notes)) for each in (readable, writable))
    reopened = {entry.place for entry in readable}
    excepted = [e for e in _matches(hidden_globs, reopened, workspace) if e.place in reopened]
    hide_patterns = [
        *(glob.spelled for glob in hidden_globs),
        *(f"!{patterns.escaped(entry.given)}" for entry in excepted),
        *(glob.spelled for glob in sealed_globs),
    ]
    hidden = [entry for entry in hidden if entry.place not in reopened] + sealed
    policy = _Policy(hidden, readable, writable, protected)
    for entry in hidden:
        if entry.place == "/" or any(within(entry.place, top) for top in ("/dev", "/proc")):
            raise ValueError(
                f"cannot express {entry}: a jail always has the system directories and its own "
                "/dev and /proc; remove it, as the rest of the host is visible only if granted"
            )
    mode = policy.access(workspace)
    grants = _grants(policy, workspace, notes)
    notes += _caveats(policy, workspace)
    unasked = ALWAYS_PROTECTED if mode == "write" else ()
    protect = [*(e.given for e in protected), *unasked, *(glob.spelled for glob in protected_globs)]
    return {
        "workspace.mode": mode,
        "workspace.protect": list(dict.fromkeys(protect)),
        "files.read": grants["read"],
        "files.write": grants["write"],
        "files.hide": [*dict.fromkeys(entry.given for entry in hidden), *hide_patterns],
    }


def _matches(
    globs: list[srt_globs.Denial], places: Iterable[str], workspace: str
) -> list[PathSetting]:
    """What the globs match at or above a grant, as plain entries: here the grant would win."""
    found = {}
    for place in sorted(places):
        for glob in globs:
            for match in glob.matches_at_or_above(place):
                inside = within(match, workspace)
                given = f"./{os.path.relpath(match, workspace)}" if inside else match
                found[match] = PathSetting(glob.key, given, match, False)
    return list(found.values())


def _honoured(
    grants: list[PathSetting], sealed: list[PathSetting], notes: list[str]
) -> Iterator[PathSetting]:
    for entry in grants:
        if entry.linked:  # Or a planted link would lift the denial of its target.
            notes.append(f"ignored {entry}: it is a link; if you mean {entry.place}, name that")
        elif secret := _covering(sealed, entry.place):
            notes.append(f"ignored {entry}: {secret} wins")
        else:
            yield entry


def _grants(policy: _Policy, workspace: str, notes: list[str]) -> dict[str, list[str]]:
    """Only rules that change something: an exact grant would also lift jail's own safeguards."""
    found: dict[str, list[str]] = {"read": [], "write": []}
    placed = {entry.place: "none" for entry in policy.hidden}
    placed[workspace] = policy.access(workspace)
    for entry in sorted(policy.writable + policy.readable, key=lambda entry: len(entry.place)):
        access = policy.access(entry.place)
        if entry.key.endswith("allowWrite") and access != "write":
            denials = policy.hidden if access == "none" else policy.protected
            notes.append(f"ignored {entry}: {_covering(denials, entry.place)} wins")
            continue
        outer = max((p for p in placed if within(entry.place, p)), key=len, default="")
        if placed.get(outer) == access or (placed.get(outer), access) == ("write", "read"):
            continue  # In the second case, workspace.protect makes it read-only.
        if problem := _ungrantable(entry):
            notes.append(f"ignored {entry}: {problem}")
            continue
        if not os.path.exists(entry.place):
            notes.append(f"{entry} does not exist, and must before a jail can start")
        placed[entry.place] = access
        found[access].append(entry.given)
    return found


def _ungrantable(entry: PathSetting) -> str | None:
    if within(_home(), entry.place):
        return "jail never grants your whole home directory; name what is needed below it"
    if entry.place in ("/tmp", "/var/tmp", "/dev/shm"):
        return "a jail has a private one"
    if any(within(entry.place, top) for top in ("/dev", "/proc", "/sys", "/run")):
        return "it can control the host, so grant it by hand if you must"
    if not _is_relative(entry) and not os.path.exists(entry.place):
        return "it does not exist"
    return None


def _is_relative(entry: PathSetting) -> bool:
    return not entry.given.startswith(("/", "~"))


def _caveats(policy: _Policy, workspace: str) -> Iterator[str]:
    for entry in policy.protected:
        if not os.path.exists(entry.place) and _covering(policy.writable, entry.place):
            yield f"{entry} does not exist; until it does, a command can create it"
    for entry in policy.hidden:
        if wider := _covering(policy.readable, entry.place):
            yield f"{entry} stays hidden, being more specific than {wider}"
    if policy.access(workspace) == "write":
        yield (
            "the files that sandbox-runtime always protects, such as .bashrc and .vscode, are "
            "protected only at the top of the workspace, unless you add patterns like **/.bashrc"
        )
    if not all(_is_relative(entry) for entries in policy for entry in entries):
        yield f"paths were compared for the workspace {workspace}; import again for another"
