"""Covers for the secret files that the workspace has at the launch, and its mask layer."""

import collections
import os
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from jail.errors import SetupError
from jail.features.covers.plan.planning import LinkTargets
from jail.features.secrets import judging, showing
from jail.features.secrets.plan.git_logins import PlannedLogins
from jail.plan import walk
from jail.plan.draft import UNSEARCHABLE
from jail.plan.plan import Plan
from jail.plan.planner import JailDraft, Planner
from jail.plan.rules import Access, Rank, ancestors, decide, within
from jail.policy import secret_names
from jail.protocol.spec import Allow, Spec, Step, StepKind
from jail.text import printable

MAX_FILES = 1024
WHY = "a secret file of the workspace"
_LIKELY_NEXT = (".env", ".env.local")
# Landlock rights add up along a path, and the jail can write its own directories of these names.
_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")


class PlannedSecrets(NamedTuple):
    """By the host's paths."""

    covered: dict[str, str]  # With what each reads as.
    masked: frozenset[str]  # The mask has these, if the jail gets one.


class SecretPlanner(Planner):
    def __init__(self, draft: JailDraft) -> None:
        super().__init__(draft)
        self._covered: dict[str, str] = {}
        self._public: list[str] = []
        self._files: list[str] = []
        self._masked: dict[str, tuple[int, str]] = {}

    def add_defaults(self) -> None:
        draft, host = self.draft, self.draft.host
        state_dir = host.resolve(host.state_dir).path
        self._walk = walk.shared(state_dir, [draft.workspace], host.machine)
        self._walk.refresh()
        # The plan depends on no directory. The owner walks again, and then writes this file.
        host.read(f"{walk.record_of(state_dir, draft.workspace)}.found", 1)
        self._hidden = {rule.path for rule in draft.rules if rule.access == Access.HIDE}
        for directory in filter(self._is_searched, sorted(self._walk.unsearchable)):
            host.depend_on_names(directory)  # A container's data, or a trick with `chmod`.
            draft.restrict(directory, Access.HIDE, UNSEARCHABLE, Rank.SAFEGUARD)
        self._files = list(filter(self._is_searched, self._walk.files))
        self._check_count()
        templates = [
            path for path in self._files if secret_names.is_template(os.path.basename(path))
        ]
        for path in self._files:
            if secret_names.of_path(path):
                self._add_file(path, templates)
            elif path.endswith(walk.SERVERS_LOCK) and draft.profile.workspace_mode == "write":
                self._protect_server(path)

    def _is_searched(self, path: str) -> bool:
        is_visible = self._hidden.isdisjoint((path, *ancestors(path)))
        return is_visible and judging.is_searched(self.draft.workspace, path)

    def _check_count(self) -> None:
        if len(self._files) > MAX_FILES:
            top, depth = self.draft.workspace, self.draft.workspace.count("/") + 2
            branches = ("/".join(os.path.dirname(p).split("/")[:depth]) for p in self._files)
            ((largest, _),) = collections.Counter(branches).most_common(1)
            fix = "set files.hide_dotenv = false in a profile"
            fix = fix if largest == top else f"add --hide {shlex.quote(largest)}, or {fix}"
            raise SetupError(printable(f"the workspace has over {MAX_FILES} secret files; {fix}"))

    def _add_file(self, path: str, templates: list[str]) -> None:
        draft, found = self.draft, self.draft.host.resolve(path)
        if found.links and not found.mode:
            draft.facts[LinkTargets].append(found.path)
        if not found.is_file:
            return
        content = judging.cover_for(draft.host, draft.workspace, path, templates)
        # The user's next line is likeliest to go here, and a cover leaves that no window.
        if content is None and (
            path == f"{draft.workspace}/.env" or draft.profile.workspace_mode == "read"
        ):
            content = os.fsdecode(draft.host.read(found.path, showing.MOST_BYTES))
        if content is None:
            self._public.append(found.path)
            return
        for name in (path, *judging.other_names(draft.host, self._walk.paths(), found.path)):
            self._cover(name, content)

    def _cover(self, path: str, content: str) -> None:
        self.draft.restrict(path, Access.BLANK, WHY, Rank.SAFEGUARD)
        self._covered[self.draft.host.resolve(path).path] = content

    def _protect_server(self, lock: str) -> None:
        if pid := judging.live_server(self.draft.host, lock):
            directory = os.path.dirname(lock)
            self.draft.restrict(directory, Access.PROTECT, "a server's data", Rank.SAFEGUARD)
            self.draft.warnings.append(judging.server_warning(directory, pid))

    def adjust_spec(self, spec: Spec) -> Spec:
        rules, draft = self.draft.settled, self.draft

        def filled(step: Step) -> Step:
            origin = rules[step.target].origin if step.target in rules else None
            if step.kind != StepKind.BLANK or origin not in self._covered:
                return step
            # Even where the jail cannot write it, since a read-only mount would record no read.
            return step._replace(source=self._covered[origin or ""], flags=Allow.WRITE)

        spec = spec._replace(steps=tuple(map(filled, spec.steps)))
        is_temporary = any(within(draft.workspace, top) for top in _TEMPORARY)
        around = decide(rules, draft.cwd)
        is_read_only = (
            around is not None and around.path == draft.cwd and around.access == Access.READ
        )
        is_bound = any(s.kind == StepKind.BIND and s.target == draft.cwd for s in spec.steps)
        is_wanted = self._files or self._covered or draft.facts[PlannedLogins].covered
        if (draft.profile.workspace_mode == "stage" and is_wanted) or (
            is_read_only and is_bound and (is_wanted or is_temporary)
        ):
            return spec._replace(mask=tuple(self._mask()))
        return spec

    def _mask(self) -> Iterator[tuple[str, int, str]]:
        """A public file stays as it is now, and the likeliest next names stay absent."""
        host, top = self.draft.host, self.draft.workspace
        granted = {
            rule.path for rule in self.draft.rules if rule.rank > Rank.WORKSPACE and rule.visible
        }
        beside = {top, *map(os.path.dirname, self._files)}
        likely = (f"{directory}/{name}" for directory in beside for name in _LIKELY_NEXT)
        self._masked = {path: (0, "") for path in likely if not host.exists(path)}
        for path in self._public:
            if within(path, top):
                self._masked[path] = (
                    host.mode(path),
                    os.fsdecode(host.read(path, showing.MOST_BYTES)),
                )
        self._masked = {
            p: each for p, each in self._masked.items() if granted.isdisjoint((p, *ancestors(p)))
        }
        above = {d for path in self._masked for d in ancestors(path) if within(d, top)}
        entries = {
            directory: (host.mode(directory), "") for directory in {top, *above}
        } | self._masked
        for path in sorted(entries, key=lambda path: path.split("/")):
            yield path[len(top) + 1 :], entries[path][0], entries[path][1]

    def conclude(self, plan: Plan) -> None:
        plan.facts.add(PlannedSecrets(self._covered, frozenset(self._masked)))
