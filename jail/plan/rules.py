"""File rules, and which of them decides a path. Pure."""

import enum
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple


class Rank(enum.IntEnum):
    """Among rules for one path, the highest decides."""

    SYSTEM = 0
    SAFEGUARD = 1  # Built-in hiding and protection, which a grant of the exact path lifts.
    WORKSPACE = 2
    WRITE = 3
    READ = 4
    PROGRAM = 5
    HIDE = 6


class Access(enum.StrEnum):
    """The values are the words that --dry-run shows."""

    READ = "read"
    WRITE = "write"
    DEVICE = "device"
    PRIVATE = "private"  # The jail's own files in memory, as in /tmp.
    HIDE = "hide"
    BLANK = "blank"  # Hidden, but a file stays readable, and is empty.
    # These depend on the rule around them and never widen it. `settle` replaces them.
    PROTECT = "protect"  # Read-only where it would be writable.
    PIN = "pin"  # Cannot be renamed or removed where it could be.
    LIBRARIES = "libs"  # Can be mapped as code where it is read-only.


class Code(enum.StrEnum):
    """How a file may be used as code under a program allowlist."""

    NONE = ""
    MAP = "map"  # Only loaded as a library.
    RUN = "run"


class Rule(NamedTuple):
    """What the jail has at `path` and below."""

    path: str
    access: Access
    why: str
    rank: Rank
    is_dir: bool = True
    origin: str | None = None  # The host path. None for what the jail makes itself.
    code: Code = Code.NONE
    pinned: bool = False
    mount_at: str = ""  # For one of `files.mounts`, where the jail has it.

    @property
    def visible(self) -> bool:
        return self.access not in (Access.HIDE, Access.BLANK)

    @property
    def is_grant(self) -> bool:
        """Whether the user has asked for it, as the workspace or by its path."""
        return self.access in (Access.READ, Access.WRITE) and self.rank >= Rank.WORKSPACE

    @property
    def from_host(self) -> bool:
        return self.visible and self.origin is not None

    def host_path(self, path: str) -> str:
        """Where `path`, at or below this rule, is on the host."""
        return f"{self.origin}{path[len(self.path) :]}"


Rules = Mapping[str, Rule]


def within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def moved(path: str, old: str, new: str) -> str:
    """What `path` is called once the directory `old` is at `new`."""
    return new + path.removeprefix(old) if within(path, old) else path


def ancestors(path: str) -> Iterator[str]:
    """The directories above `path`, nearest first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def deepest(values: Mapping[str, bool], path: str) -> bool:
    """The value of the nearest key at or above `path`. False if there is none."""
    return next((values[each] for each in (path, *ancestors(path)) if each in values), False)


def decide(rules: Rules, path: str) -> Rule | None:
    """The deepest rule at or above `path`. None means that the jail has nothing there."""
    while path and path not in rules:
        path = path.rpartition("/")[0]
    return rules.get(path)


def enclosing(rules: Rules, path: str) -> Rule | None:
    return decide(rules, path.rpartition("/")[0])


def settle(candidates: Iterable[Rule]) -> dict[str, Rule]:
    """One plain rule for each path, parents first, whatever order they were given in."""
    rules: dict[str, Rule] = {}
    for rule in sorted(candidates, key=lambda r: (r.path.split("/"), r.rank, r.access, r.why)):
        if plain := _resolved_within(rule, decide(rules, rule.path)):
            rules[rule.path] = plain
    for rule in list(rules.values()):
        rules.update(_pins_above(rule, rules))
    return dict(sorted(rules.items(), key=lambda item: item[0].split("/")))


def _resolved_within(rule: Rule, outer: Rule | None) -> Rule | None:
    """What `rule` amounts to inside `outer`. None if it changes nothing there."""
    around = outer.access if outer and outer.from_host else None
    if rule.rank == Rank.SYSTEM and rule.origin and outer and not outer.visible:
        return None  # What jail offers unasked never reaches into what is hidden.
    if rule.access == Access.PROTECT:
        return rule._replace(access=Access.READ) if around == Access.WRITE else None
    if rule.access == Access.PIN:
        return _pin(outer, rule.path, rule.is_dir) if outer and around == Access.WRITE else None
    if rule.access == Access.LIBRARIES:
        usable = outer and around == Access.READ and not outer.code
        return rule._replace(access=Access.READ, code=Code.MAP) if usable else None
    return rule


def _pin(outer: Rule, path: str, is_dir: bool) -> Rule:
    return outer._replace(path=path, origin=outer.host_path(path), is_dir=is_dir, pinned=True)


def _pins_above(rule: Rule, rules: Rules) -> Iterator[tuple[str, Rule]]:
    """Pin the writable directories above a restricted path.

    Otherwise a command could rename one, and the next run would not find the path to restrict.
    """
    if rule.access == Access.WRITE and not rule.pinned:
        return
    for directory in ancestors(rule.path):
        outer = decide(rules, directory)
        if outer and outer.access == Access.WRITE and enclosing(rules, directory):
            yield directory, _pin(outer, directory, True)


def names_in_jail(rules: Rules, on_host: str) -> set[str]:
    """Where `files.mounts` may show a host path."""
    return {
        rule.path + on_host.removeprefix(rule.origin)
        for rule in rules.values()
        if rule.path == rule.mount_at and rule.origin and within(on_host, rule.origin)
    }


def places_of(rules: Rules, on_host: str, workspace: str, mount_at: str) -> dict[str, Rule]:
    """Each path at which the jail really sees a host path, with the rule that decides there."""
    names = {on_host, moved(on_host, workspace, mount_at), *names_in_jail(rules, on_host)}
    deciding = ((name, decide(rules, name)) for name in sorted(names))
    return {
        name: rule
        for name, rule in deciding
        if rule and rule.from_host and rule.host_path(name) == on_host
    }


def restriction(rule: Rule) -> Rule | None:
    """What `rule` takes away from a wider grant that shows its files by a second path."""
    if rule.mount_at:
        return None
    if rule.access in (Access.HIDE, Access.BLANK, Access.PROTECT, Access.PIN):
        return rule
    if rule.access == Access.READ and rule.rank >= Rank.WORKSPACE:
        return Rule(rule.path, Access.PROTECT, rule.why, Rank.READ, rule.is_dir, rule.origin)
    return None


def relocate(rules: Iterable[Rule], workspace: str, mount_at: str) -> Iterator[Rule]:
    """Move the workspace's rules to `mount_at`. Restrictions also stay under the host name."""
    for rule in rules:
        moves = rule.origin is not None and within(rule.path, workspace)
        if not moves:
            yield rule
            continue
        yield rule._replace(path=mount_at + rule.path[len(workspace) :])
        if left_behind := restriction(rule):
            yield left_behind
