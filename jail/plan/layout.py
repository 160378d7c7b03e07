"""From settled rules to the steps that build the file tree, and to Landlock's copy. Pure."""

from collections.abc import Iterator, Mapping

from jail.plan.network import BUNDLE
from jail.plan.rules import Rule, Rules, ancestors, decide, enclosing
from jail.protocol.spec import Step

_LANDLOCK = {"read": "r", "write": "rw", "private": "rw", "device": "d"}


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
        if path not in mounts and _is_ours(rules, path) and made.keys().isdisjoint(ancestors(path))
    }
    covers = {step.target: step for path in mounts for step in _covers_above(rules, path)}
    everything = covers | mounts | entries
    done, ordered = {"/dev"}, list[Step]()
    for path in sorted(everything, key=lambda path: path.split("/")):
        step = everything[path]
        if _is_ours(rules, path):
            missing = [p for p in ancestors(path) if p not in done and _is_ours(rules, p)]
            ordered += (Step("dir", directory) for directory in reversed(missing))
            done.update(missing)
            if path not in entries:
                is_dir = path not in rules or rules[path].is_dir
                ordered.append(Step("dir" if is_dir else "file", path))
        ordered.append(step)
        done.add(path)
    return tuple(ordered)


def _is_ours(rules: Rules, path: str) -> bool:
    """Whether `path` lies in a tmpfs of the jail's, where making it touches nothing on the host."""
    outer = enclosing(rules, path)
    return outer is None or not outer.from_host


def _mount(rule: Rule, rules: Rules, mounted: set[str], any_program: bool) -> Step | None:
    outer = enclosing(rules, rule.path)
    runs = "x" if any_program or rule.code else ""
    if rule.access == "private":
        return Step("private", rule.path, flags="w" + runs)
    if not rule.visible:
        if outer is None or not outer.from_host:
            return None
        return Step(
            "cover" if rule.is_dir else "blank" if rule.access == "blank" else "block", rule.path
        )
    if rule.origin is None:
        return None
    if rule.path in mounted and rule.access == "read" and not rule.code:
        return None
    same = outer and outer.from_host and (outer.access, outer.code) == (rule.access, rule.code)
    if outer and same and outer.host_path(rule.path) == rule.origin and not rule.pinned:
        return None
    flags = {"read": runs, "write": "w" + runs, "device": "d"}[rule.access]
    return Step("bind", rule.path, rule.origin, flags)


def _covers_above(rules: Rules, path: str) -> Iterator[Step]:
    """Directories that exist only to hold a mount are read-only even in /tmp.

    A write beside the workspace then fails, instead of vanishing with the jail.
    """
    for directory in ancestors(path):
        outer = enclosing(rules, directory)
        below_private = outer is not None and outer.access == "private"
        if outer and below_private and directory.rpartition("/")[0] == outer.path:
            rule = decide(rules, directory)
            if rule is outer or (rule and not rule.visible):
                yield Step("cover", directory)


def landlock(rules: Rules, ordered: tuple[Step, ...], any_program: bool) -> dict[str, str]:
    """The same grants once more, as Landlock rights by path."""
    present = {step.target for step in ordered if step.kind in ("bind", "private", "file")}
    rights = {"/": "l", "/dev": "d", "/proc": "r", "/etc": "r"}
    rights |= {step.target: "r" for step in ordered if step.target == BUNDLE}
    for rule in rules.values():
        if rule.visible and (rule.from_host or rule.path in present):
            wanted = _LANDLOCK[rule.access] + "x" * (any_program or rule.code == "run")
            if rule.access == "write" and not rule.is_dir and not rule.pinned:
                wanted += "s"  # A socket is reachable only when granted by its own name.
            held = "".join(rights.get(path, "") for path in (rule.path, *ancestors(rule.path)))
            if not set(wanted) <= set(held):
                rights[rule.path] = wanted
    return rights
