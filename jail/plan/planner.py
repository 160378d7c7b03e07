"""The point at which a feature joins planning."""

import time

from jail.facts import Facts
from jail.plan import identity, system
from jail.plan.draft import Draft
from jail.plan.host import Host
from jail.plan.plan import OtherRoot, Plan
from jail.plan.rules import Rules
from jail.policy.options import Request
from jail.protocol.spec import Spec, StepKind


class JailDraft(Draft):
    """The draft of a whole jail: its rules, and all else that the phases of planning work out."""

    def __init__(self, request: Request, host: Host, workspace: str) -> None:
        self.request, self.profile = request, request.profile
        self.any_program = request.profile.allow_exec is None
        self.account = host.account(request.user)  # On the host.
        super().__init__(host, workspace, self.account if request.user else None)
        self.who = identity.inside(self.account)
        self.other_root: OtherRoot | None = None
        self.system_dirs: list[str] = []
        self.cwd = system.HOME  # Where the jail has its workspace.
        self.start_directory: str | None = None  # If that is not `cwd`.
        self.settled: Rules = {}  # From the phase `add_files` on, `rules` under the jail's paths.
        self.search_path: list[str] = []
        self.own_links: dict[str, str] = {}  # They give way to the links to grants.
        self.file_kinds: dict[str, StepKind] = {}  # Of the files that the launcher completes.
        self.options: dict[str, list[str]] = {}  # Variables that several planners add words to.
        self.root_variables: dict[str, str] = {}  # They win over jail's, but not the profile's.
        # No profile, option or command can replace these. No command may set one that is None.
        self.fixed_variables: dict[str, str | None] = {}
        self.began = time.monotonic()  # Any planner's walk since then serves the others too.
        self.facts = Facts()  # For later planners.

    def add_options(self, variable: str, *words: str) -> None:
        """For JAVA_TOOL_OPTIONS and its like. The user's own value is appended, and wins."""
        self.options.setdefault(variable, []).extend(words)


class Planner:
    """A feature's share in one plan. The methods are the phases, in order. None writes anything."""

    def __init__(self, draft: JailDraft) -> None:
        self.draft = draft

    def add_grants(self) -> None:
        """The workspace and the profile's own paths are in the draft."""

    def add_defaults(self) -> None:
        """So is what every jail gets, and what no jail gets."""

    def before_settling(self) -> None:
        """The last chance to change the rules."""

    def add_files(self) -> None:
        """Generate files for the jail, knowing `draft.settled`."""

    def adjust_files(self) -> None:
        """Every generated file is in the draft."""

    def adjust_spec(self, spec: Spec) -> Spec:
        return spec

    def conclude(self, plan: Plan) -> None:
        """Add to `plan.facts` what the feature will need while the jail is open."""
