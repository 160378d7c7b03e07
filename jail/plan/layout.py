"""From settled rules to the steps that build the file tree, and to Landlock's copy. Pure."""

from collections.abc import Iterator, Mapping

from jail.linux.landlock_rights import PathRule, Right
from jail.plan.rules import Access, Code, Rank, Rule, Rules, ancestors, decide, enclosing, within
from jail.protocol.spec import OWN_FILES, Allow, CoverKind, Step, StepKind

_ALLOWED = {Access.READ: Allow.NOTHING, Access.WRITE: Allow.WRITE, Access.PRIVATE: Allow.WRITE}
_RIGHTS = {
    Access.READ: Right.READ,
    Access.WRITE: Right.READ | Right.WRITE,
    Access.PRIVATE: Right.READ | Right.WRITE,
    Access.DEVICE: Right.DEVICE,
}
_ON_ITSELF = {CoverKind.PROTECT: StepKind.PROTECT, CoverKind.PIN: StepKind.PIN}


def steps(
    rules: Rules,
    made: Mapping[str, Step],
    mounted: set[str],
    any_program: bool,
) -> tuple[Step, ...]:
    """`made` are the jail's own files and links; `mounted`, what bubblewrap has put in place."""
    mounts = {
        step.target: step
        for rule in rules.values()
        if (step := _mount(rule, rules, mounted, any_program))
    }
    entries = {
        path: step
        for path, step in made.items()
        if path not in mounts
        and _is_in_own_tmpfs(rules, path)
        and made.keys().isdisjoint(ancestors(path))
    }
    holders = {
        step.target: step for path in mounts for step in _empty_directories_above(rules, path)
    }
    everything = holders | mounts | entries
    done, ordered = {"/dev"}, list[Step]()
    for path in sorted(everything, key=lambda path: path.split("/")):
        step = everything[path]
        if _is_in_own_tmpfs(rules, path):
            missing = [p for p in ancestors(path) if p not in done and _is_in_own_tmpfs(rules, p)]
            ordered += (Step(StepKind.DIRECTORY, directory) for directory in reversed(missing))
            done.update(missing)
            if path not in entries:
                is_dir = path not in rules or rules[path].is_dir
                ordered.append(Step(StepKind.DIRECTORY if is_dir else StepKind.FILE, path))
        ordered.append(step)
        done.add(path)
    return tuple(ordered)


def _is_in_own_tmpfs(rules: Rules, path: str) -> bool:
    """Whether `path` lies in a tmpfs of the jail's, where making it touches nothing on the host."""
    outer = enclosing(rules, path)
    return outer is None or not outer.from_host


def _mount(rule: Rule, rules: Rules, mounted: set[str], any_program: bool) -> Step | None:
    outer = enclosing(rules, rule.path)
    if rule.access == Access.PRIVATE:
        return Step(StepKind.PRIVATE, rule.path, flags=_flags(rule, any_program))
    if not rule.visible:
        if outer is None or not outer.from_host:
            return None
        return Step(_hiding_kind(rule), rule.path)
    if rule.origin is None:
        return None
    if rule.path in mounted and rule.access == Access.READ and not rule.code:
        return None
    same = outer and outer.from_host and (outer.access, outer.code) == (rule.access, rule.code)
    if outer and same and outer.host_path(rule.path) == rule.origin and not rule.pinned:
        return None
    return Step(StepKind.BIND, rule.path, rule.origin, _flags(rule, any_program))


def _hiding_kind(rule: Rule) -> StepKind:
    if rule.is_dir:
        return StepKind.EMPTY_DIRECTORY
    return StepKind.BLANK if rule.access == Access.BLANK else StepKind.BLOCK


def _flags(rule: Rule, any_program: bool) -> Allow:
    if rule.access == Access.DEVICE:
        return Allow.DEVICES
    if any_program or rule.code:
        return _ALLOWED[rule.access] | Allow.EXECUTE
    return _ALLOWED[rule.access]


def _empty_directories_above(rules: Rules, path: str) -> Iterator[Step]:
    """Directories that exist only to hold a mount are read-only even in /tmp.

    A write beside the workspace then fails, instead of vanishing with the jail.
    """
    for directory in ancestors(path):
        outer = enclosing(rules, directory)
        below_private = outer is not None and outer.access == Access.PRIVATE
        if outer and outer.rank == Rank.WORKSPACE:  # A scratch one, which is meant to vanish.
            continue
        if outer and below_private and directory.rpartition("/")[0] == outer.path:
            rule = decide(rules, directory)
            if rule is outer or (rule and not rule.visible):
                yield Step(StepKind.EMPTY_DIRECTORY, directory)


def cover_kind(rule: Rule, rules: Rules) -> CoverKind | None:
    """How a settled rule restricts the host directory around it, if it does."""
    outer = enclosing(rules, rule.path)
    if outer is None or not outer.from_host:
        return None
    if not rule.visible:
        return CoverKind(rule.access)
    if outer.access != Access.WRITE or rule.origin != outer.host_path(rule.path):
        return None
    if rule.access == Access.READ:
        return CoverKind.PROTECT
    return CoverKind.PIN if rule.pinned else None


def in_place(ordered: tuple[Step, ...], rules: Rules, staged: str | None) -> Iterator[Step]:
    """The steps, with each protected or pinned path mounted on itself instead of from the host.

    The launcher then covers whichever file has the name by then, even if the host has just saved
    a new one. That cannot happen below the host's `staged`, which is an overlay.
    """
    for step in ordered:
        kind = None
        if step.kind == StepKind.BIND:
            rule = rules[step.target]
            # An allowed program keeps its own mount, as the grant around it is noexec.
            kind = None if rule.code else cover_kind(rule, rules)
            if kind == CoverKind.PROTECT and staged and within(step.source, staged):
                kind = None
        yield Step(_ON_ITSELF[kind], step.target) if kind else step


def landlock(rules: Rules, ordered: tuple[Step, ...], any_program: bool) -> tuple[PathRule, ...]:
    """The same grants once more, as Landlock rights by path."""
    kinds = (StepKind.BIND, StepKind.PRIVATE, StepKind.FILE)
    present = {step.target for step in ordered if step.kind in kinds}
    rights = {"/": Right.LIST, "/dev": Right.DEVICE, "/proc": Right.READ, "/etc": Right.READ}
    if any_program:  # One rule, instead of one for each package. The mounts decide what can run.
        rights["/etc"] |= Right.EXECUTE
    generated = (step.target for step in ordered if step.is_generated_file)
    rights |= {path: Right.READ for path in generated if within(path, OWN_FILES)}
    for rule in rules.values():
        if rule.visible and (rule.from_host or rule.path in present):
            wanted, inherited = _rights(rule, any_program), Right.NONE
            for path in rights.keys() & {rule.path, *ancestors(rule.path)}:
                inherited |= rights[path]
            if wanted not in inherited:
                rights[rule.path] = wanted
    return tuple(PathRule(path, granted) for path, granted in rights.items())


def _rights(rule: Rule, any_program: bool) -> Right:
    rights = _RIGHTS[rule.access]
    if any_program or rule.code == Code.RUN:
        rights |= Right.EXECUTE
    if rule.access == Access.WRITE and not rule.is_dir and not rule.pinned:
        rights |= Right.CONNECT  # A socket is reachable only when granted by its own name.
    return rights
