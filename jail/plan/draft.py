"""The rules of a plan while they are being collected."""

import os
import stat

from jail.plan import untrusted
from jail.plan.host import Account, Host, Resolved
from jail.plan.rules import Access, Code, Rank, Rule, ancestors, within

# The reasons for which jail hides a directory that the user may not list.
BARRED = "its permissions keep jail from checking it"
UNSEARCHABLE = "it cannot be searched for secrets"


class Draft:
    """Collects rules under host paths. It only ever reads the host."""

    def __init__(self, host: Host, workspace: str, other_user: Account | None) -> None:
        self._other_user = other_user
        self.host = host
        self.workspace = workspace
        self.rules: list[Rule] = []
        self.links: dict[str, str] = {}
        self.not_in_home: set[str] = set()  # Grants that get no link from the jail's home.
        self.files: dict[str, str] = {}
        self.variables: dict[str, str] = {}
        self.warnings: list[str] = []
        self.create: list[str] = []
        self.notes: list[str] = []  # Empty files to make in the state directory.
        self.unprotected: list[str] = []  # To be protected, but not there to mount on.
        self.absent: list[Rule] = []  # To be hidden, should they appear while the jail is open.
        self.loaders: set[str] = set()  # Executable only for the sake of allowed programs.
        self.tainted = [workspace]  # This jail's workspace, and the trees that it can write.
        self._record = untrusted.Record(host)
        self._explained: set[str] = set()  # The trees that `accepts` has warned of.

    @property
    def rules_in_place(self) -> list[Rule]:
        """All but those of `files.mounts`, which grant nothing under their host paths."""
        return [rule for rule in self.rules if not rule.mount_at]

    @property
    def named_grants(self) -> set[str]:
        """The host's paths that the user has granted one by one, which lifts a safeguard there."""
        return {rule.path for rule in self.rules if rule.is_grant and rule.rank > Rank.WORKSPACE}

    def locate(self, given: str) -> str:
        """A profile's path as an absolute one: ~ expands, and the rest start at the workspace."""
        if given == "~" or given.startswith("~/"):
            return self.host.home + given[1:]
        return os.path.join(self.workspace, os.path.expanduser(given))

    def is_workspace_or_writable(self, path: str) -> bool:
        """Whether `path` lies in this jail's workspace, or in a tree that this jail can write."""
        return any(within(path, tree) for tree in self.tainted)

    def is_tainted(self, path: str) -> bool:
        """Whether jailed code may have written `path`, in this jail or in any earlier one."""
        return self.is_workspace_or_writable(path) or self._record.tree_of(path) is not None

    def planted_link(self, found: Resolved) -> str | None:
        """A link on the way that jailed code could have made."""
        return next((link for link, _ in found.links if self.is_tainted(link)), None)

    def is_trusted(self, found: Resolved) -> bool:
        return not self.is_tainted(found.path) and self.planted_link(found) is None

    def earlier_tree(self, found: Resolved) -> str | None:
        """The recorded tree that makes `found` untrusted, unless this jail's own trees do too."""
        names = [*(link for link, _ in found.links), found.path]
        if any(map(self.is_workspace_or_writable, names)):
            return None
        return next(filter(None, map(self._record.tree_of, names)), None)

    def accepts(self, found: Resolved, name: str) -> bool:
        """As `is_trusted`, but it warns, once for each tree, if an earlier jail is the cause."""
        if self.is_trusted(found):
            return True
        tree = self.earlier_tree(found)
        if found.mode and tree and tree not in self._explained:
            self._explained.add(tree)
            self.warnings.append(f"{name} is not used: {untrusted.reason(tree)}")
        return False

    def grant(
        self, found: Resolved, access: Access, why: str, rank: Rank, code: Code = Code.NONE
    ) -> None:
        """Add a rule, and the links that let the jail reach it under the name it was given."""
        self.rules.append(Rule(found.path, access, why, rank, found.is_dir, found.path, code))
        self.links.update(found.links)

    def offer(self, path: str, why: str) -> bool:
        """Make `path` readable if it exists and no jailed code had a say in where it leads."""
        found = self.host.resolve(path)
        usable = (found.is_dir or found.is_file) and not within(self.host.home, found.path)
        usable = usable and self.accepts(found, path)
        if usable and all(map(self._may_enter, ancestors(found.path))):
            self.grant(found, Access.READ, why, Rank.SYSTEM)
            return True
        return False

    def _may_enter(self, directory: str) -> bool:
        """Under --user, root's own toolchains are often out of that user's reach."""
        if (user := self._other_user) is None:
            return True
        found = self.host.machine.lstat(directory)
        if found.st_uid == user.uid:
            return bool(found.st_mode & stat.S_IXUSR)
        if found.st_gid in user.groups:
            return bool(found.st_mode & stat.S_IXGRP)
        return bool(found.st_mode & stat.S_IXOTH)

    def restrict(self, path: str, access: Access, why: str, rank: Rank) -> bool:
        """Hide, protect or pin `path` under each of its names. False if nothing is there."""
        found = self.host.resolve(path)
        self.rules += (Rule(link, Access.PIN, why, rank, False, link) for link, _ in found.links)
        if self.planted_link(found) and self._is_system(found.path):
            return True  # Otherwise a link planted at `.env` could blank the C library.
        if found.mode and found.path != "/":
            self.rules.append(Rule(found.path, access, why, rank, found.is_dir, found.path))
        elif access == Access.PROTECT:
            self.unprotected.append(found.path)
        elif access in (Access.HIDE, Access.BLANK) and not found.mode:
            self.absent.append(Rule(found.path, access, why, rank, False, found.path))
        return bool(found.mode or found.links)

    def _is_system(self, path: str) -> bool:
        offered = (rule.path for rule in self.rules if rule.rank == Rank.SYSTEM)
        return not self.is_tainted(path) and any(within(path, tree) for tree in offered)

    def hide_barred(self) -> None:
        """Call last. After `chmod 0`, what should be hidden or protected would pass for absent."""
        for path in sorted(filter(self.is_workspace_or_writable, self.host.barred)):
            self.restrict(path, Access.HIDE, BARRED, Rank.HIDE)
            self.warnings.append(f"{path} is hidden, as {BARRED}")
