"""What the three agents have in common."""

from jail.features.agent_settings.bundle import Document, Table
from jail.features.agent_settings.plan.files import Files
from jail.features.agent_settings.plan.sieve import Sieve
from jail.plan.planner import JailDraft
from jail.plan.system import HOME


class Agent:
    """A subclass says which of its files come in. Every path in the results is the jail's."""

    name: str
    policy_directory: str

    def __init__(self, draft: JailDraft) -> None:
        self.draft, self.host = draft, draft.host
        self.directory = self.find_directory()  # On the host.
        self.inside = f"{HOME}/.{self.name}"
        places = {self.directory: self.inside, self.policy_directory: self.policy_directory}
        self.files = Files(draft, places)
        self.sieve = Sieve(draft, self.files)
        self.documents: dict[str, Document] = {}  # In the home.
        self.policy: dict[str, Table] = {}  # In /etc.

    def find_directory(self) -> str:
        raise NotImplementedError

    def add_policy(self) -> None:
        """The machine's. Keys that jail does not know come too, since any may forbid something."""
        raise NotImplementedError

    def add_users(self) -> None:
        raise NotImplementedError

    def moved_by(self, variable: str) -> str | None:
        value = self.host.variable(variable) or ""
        return value.rstrip("/") if value.startswith("/") else None

    def add_document(self, path: str, wanted: Table, enforced_keys: str = "") -> None:
        enforced = {key: wanted[key] for key in enforced_keys.split() if key in wanted}
        if wanted:
            self.documents[path] = Document(wanted, enforced)

    def add_folders(self, names: str, *, guards: bool = False) -> None:
        for name in names.split():
            self.files.add_entries(f"{self.directory}/{name}", guards=guards)

    def for_this_project(self, by_path: object) -> Table:
        """The workspace's entry in a table of projects, under its path in the jail."""
        if isinstance(by_path, dict) and self.draft.workspace in by_path:
            return {self.draft.cwd: by_path[self.draft.workspace]}
        return {}
