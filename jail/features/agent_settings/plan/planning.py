"""`files.settings` for coding agents: what goes into the jail's /etc, and what into its home."""

import os

from jail.features.agent_settings import formats, merging
from jail.features.agent_settings.bundle import MAX_FILE, Bundle, Bundles
from jail.features.agent_settings.plan.agent import Agent
from jail.features.agent_settings.plan.claude import Claude
from jail.features.agent_settings.plan.codex import Codex
from jail.features.agent_settings.plan.gemini import Gemini
from jail.plan.plan import Plan
from jail.plan.planner import JailDraft, Planner
from jail.plan.rules import within
from jail.plan.system import HOME
from jail.protocol.spec import Allow, Spec


class AgentPlanner(Planner):
    def __init__(self, draft: JailDraft) -> None:
        super().__init__(draft)
        self._bundles: list[Bundle] = []
        self._programs: set[str] = set()  # Generated files that can be run.

    def adjust_files(self) -> None:
        """A profile that only names the program gets the machine's policy alone."""
        profile = self.draft.profile
        for kind in (Claude, Codex, Gemini):
            if kind.name in (*profile.settings, *profile.tools):
                agent = kind(self.draft)
                agent.add_policy()
                if kind.name in profile.settings:
                    agent.add_users()
                self._fill_etc(agent)
                self._fill_home(agent)

    def _fill_etc(self, agent: Agent) -> None:
        """Where the profile's `files.etc` has the same file, the machine's keys win."""
        files = self.draft.files
        for path, policy in agent.policy.items():
            if policy:
                own = formats.parse(path, files.get(path, "").encode())
                files[path] = formats.dump(path, merging.laid_over(own, policy))
        for path, source in agent.files.copies.items():
            if not within(path, HOME):
                self._generate(path, source)

    def _generate(self, path: str, source: str) -> None:
        self.draft.files[path] = os.fsdecode(self.draft.host.read(source, MAX_FILE))
        if self.draft.host.resolve(source).is_program:
            self._programs.add(path)

    def _fill_home(self, agent: Agent) -> None:
        draft, top, is_free = self.draft, f"{HOME}/", agent.files.is_free
        copies = {path: source for path, source in agent.files.copies.items() if is_free(path)}
        documents = {path: each for path, each in agent.documents.items() if is_free(path)}
        notes = list(dict.fromkeys(agent.files.notes))
        if draft.profile.has_lasting_home:
            copies = {path.removeprefix(top): source for path, source in copies.items()}
            documents = {path.removeprefix(top): each for path, each in documents.items()}
            self._bundles.append(Bundle(agent.name, copies, documents, notes))
        elif draft.other_root:
            draft.warnings.append(f"on an image, your settings for {agent.name} need a --home")
        else:
            draft.warnings += notes
            for path, source in copies.items():
                self._generate(path, source)
            draft.files |= {path: formats.dump(path, d.wanted) for path, d in documents.items()}

    def adjust_spec(self, spec: Spec) -> Spec:
        steps = (
            step._replace(flags=Allow.EXECUTE) if step.target in self._programs else step
            for step in spec.steps
        )
        return spec._replace(steps=tuple(steps))

    def conclude(self, plan: Plan) -> None:
        plan.facts.add(Bundles(self._bundles))
