"""The option that would grant a refused path, if there is one and it is safe to suggest.

The path is often the command's choice. So the words say no more about the host than whether a
path exists, and never where one of the host's links leads.
"""

import contextlib
import itertools
import os
import shlex
import stat
import sys
from typing import NamedTuple

from jail.plan import grants, secrets, system
from jail.plan.draft import BARRED, UNSEARCHABLE, Draft
from jail.plan.host import Host, Resolved
from jail.plan.plan import Plan
from jail.plan.rules import Access, Rank, Rule, ancestors, decide, names_in_jail, within
from jail.policy import executed

NEVER = "it cannot be granted"
_SECRET = "it may hold a secret, which the command could then read and pass on"
_EXECUTED = "programs on the host may execute what is written there"
_SECRET_NAMES = (
    ".env",
    ".ssh",
    ".gnupg",
    ".aws",
    ".kube",
    ".netrc",
    "id_",
    "credentials",
    "secrets",
)
_SECRET_ENDINGS = (".pem", ".key", ".p12", ".pfx", ".kdbx", ".env", "token")
_SYSTEM = (*system.DIRECTORIES, "/etc", "/opt", "/boot", "/run", "/var/spool", "/var/lib")
_MOST_ENTRIES = 200  # Of a directory that is searched for what the host executes.


class Remedy(NamedTuple):
    advice: str
    fix: tuple[str, ...] = ()  # Empty unless adding these options is enough, and needs no warning.


def warned(risk: str, *options: str) -> Remedy:
    return Remedy(f"warning: {risk}. If you accept that, grant it with {shlex.join(options)}")


def _beyond_the_user(found: Resolved, access: Access) -> Remedy | None:
    if found.mode and not os.access(found.path, os.R_OK if access == Access.READ else os.W_OK):
        return Remedy(f"{NEVER}: you may not {access} it outside the jail either")
    return None


def _is_users_own(path: str) -> bool:
    """Its owner may change a file's mode, whatever that is."""
    with contextlib.suppress(OSError):
        return os.lstat(path).st_uid == os.getuid()
    return False


class Remedies:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        draft = self._draft()
        named = secrets.locations(draft)
        self._secrets = [*named, *(draft.host.resolve(path).path for path in named)]

    def _draft(self) -> Draft:
        """A new one each time, as a Host remembers and counts every question."""
        draft = Draft(Host(), self._plan.workspace, None)
        draft.tainted += (
            rule.origin
            for rule in self._plan.rules.values()
            if rule.origin and rule.access == Access.WRITE
        )
        return draft

    def on_host(self, inside: str) -> str:
        """The host's path for one of the jail's."""
        plan = self._plan
        above = (plan.rules.get(path) for path in (inside, *ancestors(inside)))
        if mount := next((rule for rule in above if rule and rule.path == rule.mount_at), None):
            return mount.host_path(inside)
        if within(inside, plan.spec.cwd) and plan.profile.has_host_workspace:
            return plan.workspace + inside.removeprefix(plan.spec.cwd)
        if within(inside, system.HOME):
            return plan.host.home + inside.removeprefix(system.HOME)
        return inside

    def secret_location(self, *paths: str) -> str | None:
        return next((p for p in self._secrets if any(within(path, p) for path in paths)), None)

    def host_has(self, inside: str) -> bool:
        """For a path in a hidden or secret location, whether the host has that location."""
        path, rule = self.on_host(inside), decide(self._plan.rules, inside)
        if rule and not rule.visible:
            return True
        real = os.path.realpath(path)
        state = next((s for s in self._plan.host.state_dirs if within(real, s)), None)
        return os.path.exists(state or self.secret_location(path, real) or path)

    def is_socket(self, inside: str) -> bool:
        return stat.S_ISSOCK(Host().resolve(self.on_host(inside)).mode)

    def for_path(self, action: str, inside: str) -> Remedy:
        """`action` is read, write, or remove, which needs the directory."""
        draft, path, rule = self._draft(), self.on_host(inside), decide(self._plan.rules, inside)
        access = Access.READ if action == "read" else Access.WRITE
        found = draft.host.resolve(path)
        if any(within(found.path, draft.host.resolve(s).path) for s in draft.host.state_dirs):
            return Remedy(f"{NEVER}: it is jail's own state")
        if draft.planted_link(found):
            return Remedy(f"{NEVER} by this name: jailed code could have made a link on the way")
        if rule and rule.mount_at and rule.access == Access.READ:
            return Remedy("end that mount with :rw")
        if rule and rule.origin and names_in_jail(self._plan.rules, rule.origin) & {rule.path}:
            if rule.rank == Rank.SAFEGUARD:
                mount = f"{rule.origin}:{rule.path}" + (":rw" if access == Access.WRITE else "")
                return warned(_EXECUTED if rule.visible else _SECRET, "--mount", mount)
            return Remedy("remove that rule")
        if rule and rule.visible and rule.path != inside and stat.S_ISSOCK(found.mode):
            return self._grant(draft, Access.WRITE, path, rule)  # Its directory can stay as it is.
        if rule and rule.origin and rule.why in (UNSEARCHABLE, BARRED):
            return Remedy(
                f"on the host, make {shlex.quote(rule.origin)} a directory that you may list"
            )
        if rule and rule.rank > Rank.WRITE and not within(inside, "/proc"):
            if rule.visible and action != "remove" and not _is_users_own(found.path):
                return _beyond_the_user(found, access) or self._restricted(rule)
            return self._restricted(rule)
        location = self.secret_location(path, found.path)
        if location or (rule and not rule.visible):
            risk = _SECRET if access == Access.READ else f"{_SECRET}, and {_EXECUTED}"
            hidden = location or (rule and rule.origin) or path
            if access == Access.WRITE and not found.mode and os.path.isdir(hidden):
                path = hidden  # Only what exists can be granted.
            beyond = path == hidden and _beyond_the_user(draft.host.resolve(path), access)
            return beyond or warned(risk, f"--{access}", path)
        if access == Access.READ and not found.mode:
            return Remedy(f"{NEVER}: the host does not have it either")
        if not found.mode:
            return self._new_path(draft, path, rule)
        if action == "remove":
            path = os.path.dirname(path)
        return self._grant(draft, access, path, rule)

    def _restricted(self, rule: Rule) -> Remedy:
        """At the same path, --read and --hide win over --write."""
        assert rule.origin is not None
        if rule.visible and rule.rank == Rank.READ:
            return Remedy(f"remove that rule, and grant it with --write {shlex.quote(rule.origin)}")
        return Remedy("remove that rule")

    def _new_path(self, draft: Draft, path: str, rule: Rule | None) -> Remedy:
        """Only what exists can be granted: the directory above it, or else it must be made."""
        first_missing = path
        for directory in ancestors(path):
            if draft.host.resolve(directory).mode:
                break
            first_missing = directory
        parent = os.path.dirname(first_missing)
        wide = self._grant(draft, Access.WRITE, parent, rule)
        is_protected = rule is not None and rule.rank == Rank.SAFEGUARD
        if wide.fix or is_protected or any(within(path, d) for d in ("/proc", "/sys", "/dev")):
            return wide
        if any(draft.host.exists(f"{directory}/HEAD") for directory in ancestors(path)):
            return wide  # A file that is made for git, such as a lock, would stop the user's own.
        narrow = self._grant(draft, Access.WRITE, first_missing, rule)
        return Remedy(f"create {shlex.quote(first_missing)} on the host first; {narrow.advice}")

    def _grant(self, draft: Draft, access: Access, path: str, rule: Rule | None) -> Remedy:
        found = draft.host.resolve(path)
        if grants.exposure(draft, found, draft.host.account(None), access):
            if within(path, "/dev"):
                return Remedy("a device is granted with files.devices in a profile")
            return Remedy(NEVER)
        if access == Access.WRITE and found.path == self._plan.workspace and rule:
            return Remedy("keep its changes for review with --stage, or use -p dev", ("--stage",))
        if beyond := _beyond_the_user(found, access):
            return beyond
        options = (f"--{access}", path)
        if stat.S_ISSOCK(found.mode):
            return warned("it leads to a program on the host", "--write", path)
        if access == Access.WRITE and self._may_be_executed(draft, path, found, rule):
            return warned(_EXECUTED, *options)
        if self._may_be_secret(path) or self._may_be_secret(found.path):
            return warned(_SECRET, *options)
        if found.mode and not (found.is_file or found.is_dir):
            return warned("it leads to a program on the host", *options)
        advice = f"grant it with {shlex.join(options)}"
        if access == Access.WRITE and not within(found.path, self._plan.workspace):
            advice += " if the host runs nothing from there"
        return Remedy(advice, options)

    def _is_setting(self, path: str) -> bool:
        home = self._plan.host.home
        return path.startswith(f"{home}/.") and not within(path, self._plan.workspace)

    def _may_be_secret(self, path: str) -> bool:
        names = path.removeprefix(self._plan.workspace + "/").casefold().split("/")
        return (
            self._is_setting(path)
            or any(name.startswith(_SECRET_NAMES) for name in names)
            or names[-1].endswith(_SECRET_ENDINGS)
        )

    def _may_be_executed(self, draft: Draft, path: str, found: Resolved, rule: Rule | None) -> bool:
        if rule and rule.rank == Rank.SAFEGUARD:
            return True
        if any(executed.matches(p.lstrip("/")) or self._is_setting(p) for p in (path, found.path)):
            return True
        if within(self._plan.workspace, found.path) or _holds_executed_files(found.path):
            return True
        if within(found.path, self._plan.workspace):
            return False
        own_code = (sys.prefix, os.path.dirname(os.path.dirname(__file__)))
        places = (*_SYSTEM, *own_code, f"{draft.host.home}/bin", *draft.host.search_path())
        real = (draft.host.resolve(place).path for place in places)
        return any(within(found.path, place) or within(place, found.path) for place in real)


def _holds_executed_files(directory: str) -> bool:
    """Whether it is a project, or holds some."""
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        for entry in itertools.islice(entries, _MOST_ENTRIES):
            if executed.matches(entry.name) or os.path.lexists(f"{entry.path}/.git"):
                return True
    return False


def for_program(plan: Plan, name: str, found: Resolved) -> Remedy:
    """`name` is where the caller's PATH has a program. Its links must come along with it."""
    draft, remedies = Draft(Host(), plan.workspace, None), Remedies(plan)
    if draft.planted_link(found):
        return Remedy(f"{NEVER} by this name: jailed code could have made a link on the way")
    directory = os.path.dirname(found.path)
    prefix = os.path.dirname(directory)
    paths = [name]
    if draft.host.resolve(f"{prefix}/pyvenv.cfg").is_file:
        paths.append(prefix)
    elif "/node_modules/" in found.path:
        paths.append(found.path.partition("/node_modules/")[0] + "/node_modules")
    options = tuple(word for path in paths for word in ("--read", path))
    for path in paths:
        granted = draft.host.resolve(path)
        if grants.exposure(draft, granted, draft.host.account(None), Access.READ):
            return Remedy(NEVER)
        if remedies.secret_location(path, granted.path):
            return warned(_SECRET, *options)
    return Remedy(f"grant it with {shlex.join(options)}", options)


def for_allowlist(plan: Plan, name: str, inside: str) -> Remedy:
    """Allowing a program also makes it readable."""
    draft, remedies = Draft(Host(), plan.workspace, None), Remedies(plan)
    found = draft.host.resolve(remedies.on_host(inside))
    if grants.exposure(draft, found, draft.host.account(None), Access.READ):
        return Remedy(NEVER)
    if "/" in name and draft.planted_link(draft.host.resolve(draft.locate(name))):
        name = inside  # The option refuses a link that jailed code could have made.
    if remedies.secret_location(found.path):
        return warned(_SECRET, "--allow-exec", name)
    return Remedy(f"allow it with --allow-exec {shlex.quote(name)}", ("--allow-exec", name))
