"""Git's share in a plan: the trees to give private repositories, and the scripts to protect."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from jail.features.git.plan import asking, config_files, linked
from jail.features.git.plan.config_files import Reader
from jail.features.git.plan.ignore_file import Ignored
from jail.features.git.plan.protection import Protection, Repository
from jail.features.git.plan.url_includes import UrlIncludes
from jail.features.git.storage import layout, setup
from jail.features.git.storage.needed_files import NeededEverywhere
from jail.features.git.storage.setup import Setup
from jail.linux.landlock_rights import PathRule, Right
from jail.plan import untrusted, walk
from jail.plan.draft import Draft
from jail.plan.plan import Plan
from jail.plan.planner import JailDraft, Planner
from jail.plan.rules import Access, Rank, Rule, ancestors, places_of, within
from jail.policy import executed
from jail.policy.patterns import is_pattern
from jail.protocol.spec import GIT_FILES, Spec, Step, StepKind

_NO_SETTINGS = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": "/dev/null"}
_LARGEST_LIST = 1 << 20


class PlannedGit(NamedTuple):
    setups: tuple[Setup, ...]  # A stage's store is left for the owner to fill in.
    work_trees: tuple[str, ...]  # Those whose settings were gone through.
    executed: tuple[str, ...]  # Staged paths that the host's git would run.
    outer_repository: str | None


class Everywhere(list[list[str]]):
    """The user's settings that hold in the workspace, from the planner that passes them on."""


class Conditional(list[list[str]]):
    """Those that it passes on or withholds under an `includeIf`, which the jail's git judges."""


class HiddenSettings(dict[str, bool]):
    """Whether it leaves out the settings in the files at and below each path."""


class Explanations(dict[str, str]):
    """The warning for each text by which git refuses without saying why."""


class GitPlanner(Planner):
    def __init__(self, draft: JailDraft) -> None:
        super().__init__(draft)
        draft.facts.add(reader := Reader(draft))
        draft.facts.add(Explanations())
        draft.facts.add(UrlIncludes())
        self._reader, self._trees = reader, list[str]()
        self._work_trees: list[str] = []
        self._private: set[str] = set()  # The git directories that the owner will cover.
        self._protection: Protection | None = None
        self._outside: str | None = None

    def add_grants(self) -> None:
        draft = self.draft
        if draft.profile.has_host_workspace:
            mode = draft.profile.workspace_mode
            self._outside = linked.grant(draft, self._reader, mode, draft.account)
        written = (rule.path for rule in draft.rules if rule.access == Access.WRITE and rule.is_dir)
        self._trees = untrusted.outermost(written)

    def before_settling(self) -> None:
        if not self._trees:
            return
        draft, reader = self.draft, self._reader
        repositories = self._repositories()
        # The user's other shells may lack the variables that choose different files.
        outer = [
            config_files.system_file(reader.program),
            *config_files.default_global_files(draft.host),
        ]
        outer += config_files.outer_files(draft.host, reader.program)
        reader.load([*outer, *(file for each in repositories for file in each.config_files)])
        self._protection = protection = Protection(
            draft, reader, self._trees, is_staged=draft.profile.workspace_mode == "stage"
        )
        protection.add_outer(outer, repositories)
        for repository in repositories:
            protection.add(repository)
        for top in self._work_trees:
            linked.remember(draft, reader, top)
        if left_out := protection.left_out + (reader.unread if reader.program else []):
            draft.warnings.append(
                f"jail's search for what the host's git runs reached its bound at {left_out[0]}; "
                "what lies beyond is not protected"
            )
        draft.hide_barred()

    def _hidden(self) -> list[str]:
        rules = (*self.draft.rules, *self.draft.absent)
        hidden = (rule.path for rule in rules if rule.access in (Access.HIDE, Access.BLANK))
        granted = {
            rule.path
            for rule in self.draft.rules_in_place
            if rule.visible and rule.rank > Rank.WORKSPACE and rule.access != Access.PROTECT
        }
        named = {rule.path for rule in rules if rule.rank == Rank.HIDE}
        inside = (path for path in hidden if any(within(path, tree) for tree in self._trees))
        return sorted({path for path in inside if path in named or path not in granted})

    def _repositories(self) -> list[Repository]:
        """As the last walk found them. The owner walks again, and plans anew if need be."""
        draft, host = self.draft, self.draft.host
        work_trees, bare = list[str](), list[str]()
        for tree in self._trees:
            record = walk.record_of(state_dir := host.resolve(host.state_dir).path, tree)
            if listed := host.read(f"{record}.found", _LARGEST_LIST):
                found = walk.repositories_in(listed)
            else:
                (first := walk.shared(state_dir, [tree], host.machine)).refresh()
                found = first.work_trees, first.bare
            work_trees += found[0]
            bare += found[1]
        above = (top for tree in self._trees for top in (tree, *ancestors(tree)))
        git_dirs = {
            top: git_dir.path
            for top in dict.fromkeys([draft.workspace, *work_trees, *above])
            if (git_dir := linked.git_dir_of(draft, top))
        }
        self._work_trees += git_dirs
        repositories = [Repository(d, layout.common_dir_of(d), top) for top, d in git_dirs.items()]
        tops = layout.by_repository({top: git_dirs[top] for top in work_trees if top in git_dirs})
        self._private = {p for p in tops if layout.may_be_covered(p, tops[p], draft.workspace)}
        for common in filter(tops.__contains__, bare):
            for top in tops[common]:
                is_missed = within(top, draft.workspace) or common not in self._private
                if within(top, common) and is_missed:
                    linked.warn_of_nesting(draft, top, common)
        direct = (path for path in bare if layout.common_dir_of(path) not in self._private)
        return repositories + [Repository(path, path, None) for path in direct]

    def adjust_spec(self, spec: Spec) -> Spec:
        files = self._own_files()
        if not self._trees and not files:
            return spec
        made = {step.target for step in spec.steps}
        directories = [Step(StepKind.DIRECTORY, p) for p in ("/run", GIT_FILES) if p not in made]
        directories.append(Step(StepKind.OWN_DIRECTORY, GIT_FILES))
        steps = (*spec.steps, *directories, *(Step(StepKind.FILE, *each) for each in files.items()))
        # Landlock passes over a directory that a mount covers, so its rule goes to the parent.
        covered = {self._outside, *self._private}
        covered.update(tree for tree in self._trees if tree.endswith("/.git"))
        parents = (
            PathRule(os.path.dirname(r.path), r.rights) for r in spec.landlock if r.path in covered
        )
        landlock = (*spec.landlock, *parents, PathRule(GIT_FILES, Right.READ))
        return spec._replace(steps=steps, landlock=landlock)

    def _own_files(self) -> dict[str, str]:
        """Those that the owner rewrites while the jail is open."""
        draft = self.draft

        def in_jail(path: str) -> Iterable[str]:
            return places_of(draft.settled, path, draft.workspace, draft.cwd)

        ignored, choosers = draft.facts.get(Ignored), draft.facts[UrlIncludes].files(in_jail, {})
        files = ignored.files(in_jail) if ignored else {}
        return files | {path: text for path, text in choosers.items() if text}

    def conclude(self, plan: Plan) -> None:
        outer = _enclosing_repository(self.draft) if plan.profile.has_host_workspace else None
        scripts = tuple(dict.fromkeys(self._protection.executed)) if self._protection else ()
        setups = []
        if self._trees:
            whole = self._setup(plan)
            staged = [tree for tree in whole.trees if plan.is_staged and self._is_staged(tree)]
            live = [tree for tree in whole.trees if tree not in staged]
            if plan.is_staged:
                trees = [plan.workspace, *(tree for tree in staged if tree != plan.workspace)]
                setups.append(whole._replace(trees=trees, held=[], mount_points=[], is_staged=True))
                whole = whole._replace(
                    writable=whole.writable | dict.fromkeys(trees, False),
                    held=[],
                    mount_points=[],
                    outside=None,
                )
            if live:
                key = (whole.workspace, live, whole.account, *self._what_is_seen(plan))
                store = f"{whole.state_dir}/repositories/stores/{setup.name_for(*key)}"
                setups.append(whole._replace(trees=live, store=store))
        if ignored := self.draft.facts.get(Ignored):
            plan.facts.add(ignored)
        plan.facts.add(self.draft.facts.get(NeededEverywhere) or NeededEverywhere())
        plan.facts.add(self.draft.facts[Explanations])
        plan.facts.add(self.draft.facts[UrlIncludes])
        plan.facts.add(PlannedGit(tuple(setups), tuple(self._work_trees), scripts, outer))

    def _what_is_seen(self, plan: Plan) -> tuple[object, ...]:
        """Only jails that have the same home, and see the same files, share a store."""
        profile, draft = plan.profile, self.draft
        granted = (
            draft.host.resolve(draft.locate(p)) for p in (*profile.readable, *profile.writable)
        )
        inside = [found.path for found in granted if within(found.path, plan.workspace)]
        return profile.home_key, profile.hide, profile.hide_dotenv, inside

    def _is_staged(self, tree: str) -> bool:
        return within(tree, self.draft.workspace) or tree == self._outside

    def _setup(self, plan: Plan) -> Setup:
        draft, host = self.draft, self.draft.host
        writable = self._writable(plan)
        account = plan.spec.account
        given = Setup(
            state_dir=host.resolve(host.state_dir).path,
            store="",
            workspace=plan.workspace if plan.profile.has_host_workspace else self._trees[0],
            workspace_in_jail=plan.spec.cwd if plan.profile.has_host_workspace else self._trees[0],
            trees=self._trees,
            writable=writable,
            hidden=self._hidden(),
            held=[],
            mount_points=[],
            git=self._reader.program,
            bwrap=plan.spec.bwrap[0],
            env=asking.environment(draft) if "git" in plan.profile.settings else _NO_SETTINGS,
            account=[account[0], account[1], list(account[2])] if account else None,
            everywhere=list(draft.facts.get(Everywhere) or ()),
            conditional=list(draft.facts.get(Conditional) or ()),
            hidden_settings=dict(draft.facts.get(HiddenSettings) or {}),
            granted=sorted(draft.named_grants),
            url_conditions=sorted({each.condition for each in draft.facts[UrlIncludes].values()}),
            is_lasting=plan.profile.has_lasting_home,
            outside=self._outside,
            hide_patterns=_hide_patterns(plan),
            directories={
                rule.origin: rule.path if rule.visible else ""
                for rule in plan.rules.values()
                if rule.origin and rule.is_dir
            },
        )
        return self._with_held(given, plan)

    def _writable(self, plan: Plan) -> dict[str, bool]:
        """By the host's path. A read-only name says nothing of a path that has a writable one."""

        def decides(rule: Rule) -> bool:
            if rule.access == Access.WRITE or not plan.profile.mounts:
                return True
            return all(r.access != Access.WRITE for r in plan.places_of(rule.origin or "").values())

        rules = sorted(
            filter(decides, plan.rules.values()),
            key=lambda r: (r.origin or "", r.access == Access.WRITE),
        )
        writable = dict.fromkeys(self._trees, True)
        granted = {rule.path for rule in self.draft.rules_in_place if rule.is_grant}
        for rule in rules:
            path, may_write = rule.origin or "", rule.access == Access.WRITE
            above = next((writable[p] for p in (path, *ancestors(path)) if p in writable), None)
            is_only_pinned = rule.pinned and above == may_write and path not in granted
            if above is not None and not is_only_pinned:
                writable[path] = may_write or path in self._trees
        return writable

    def _with_held(self, given: Setup, plan: Plan) -> Setup:
        assert self._protection is not None
        # A mount can make a read-only workspace writable under another name.
        names = executed.HELD if plan.profile.workspace_mode in ("write", "read") else {}
        hooks = self._protection.hook_directories
        paths = untrusted.outermost([*(f"{plan.workspace}/{name}" for name in names), *hooks])
        # A grant of the directory itself lifts this too.
        held = [path for path in paths if given.may_write(path) and path not in given.writable]
        used = (
            f"{plan.workspace}/{name}" for name in names if any(map(self._has_tool, names[name]))
        )
        needed = {
            *(used if self.draft.host.exists(f"{plan.workspace}/.git") else ()),
            *(p for p in held for hook in hooks if within(hook, p)),
        }
        return given._replace(held=held, mount_points=[path for path in held if path in needed])

    def _has_tool(self, sign: str) -> bool:
        draft = self.draft
        paths = (
            [draft.locate(sign)]
            if "/" in sign
            else [f"{d}/{sign}" for d in draft.host.search_path()]
        )
        return any(draft.host.resolve(path).mode for path in paths)


def _hide_patterns(plan: Plan) -> list[list[str]]:
    if not any(map(is_pattern, plan.profile.hide)):
        return []
    from jail.features.covers.plan.search import Searched

    entries = plan.facts[Searched].search.entries
    return [[entry.given, entry.base] for entry in entries if entry.access == Access.HIDE]


def _enclosing_repository(draft: Draft) -> str | None:
    if draft.host.resolve(f"{draft.workspace}/.git").mode:
        return None
    above = ancestors(draft.workspace)
    return next((path for path in above if draft.host.resolve(f"{path}/.git").mode), None)
