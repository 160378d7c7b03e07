"""Gemini CLI's files.

It ignores system settings that root does not own, and in a jail root owns nothing. So the machine's
are laid into the user's, in Gemini's own order.
"""

import os
from typing import Any

from jail.errors import SetupError
from jail.features.agent_settings.bundle import Document, Table
from jail.features.agent_settings.merging import laid_over
from jail.features.agent_settings.plan.agent import Agent
from jail.features.agent_settings.plan.sieve import Rule, each, whole, withheld, without_text
from jail.plan.rules import within

_SETTINGS = """
admin advanced agents billing context contextManagement experimental general hooksConfig ide mcp
model modelConfigs output privacy security skills ui extensions
"""
_ENFORCED = "admin hooks hooksConfig mcp security tools policyPaths adminPolicyPaths"
_ADDING = ("exclude", "excluded", "disabled", "hooks", "policyPaths", "adminPolicyPaths")
# No variable turns these off. Its code is read-only here, and the statistics' host is refused.
_IN_A_JAIL = {
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    "privacy": {"usageStatisticsEnabled": False},
}


def _pass_on(server: Table, name: str) -> None:
    server["env"][name] = f"${name}"


class Gemini(Agent):
    name, policy_directory = "gemini", "/etc/gemini-cli"

    def find_directory(self) -> str:
        return f"{self.moved_by('GEMINI_CLI_HOME') or self.host.home}/.gemini"

    def add_policy(self) -> None:
        top, rule = self.policy_directory, self.sieve.table(self._rules(), whole)
        system = self.moved_by("GEMINI_CLI_SYSTEM_SETTINGS_PATH") or f"{top}/settings.json"
        defaults = self.moved_by("GEMINI_CLI_SYSTEM_DEFAULTS_PATH")
        defaults = defaults or f"{os.path.dirname(system)}/system-defaults.json"
        self._defaults, self._system = (
            self.sieve.read(defaults, rule),
            self.sieve.read(system, rule),
        )
        if policies := self._policies([f"{top}/policies"], "", must_exist=False):
            self._system["adminPolicyPaths"] = policies
        if self._system and not self.files.is_free(f"{self.inside}/settings.json"):
            raise SetupError(
                "the machine's policy for Gemini CLI cannot apply while the jail is granted "
                f"{self.directory}/settings.json; leave out that grant"
            )
        self._add_settings({})

    def add_users(self) -> None:
        rule = self.sieve.table(each(_SETTINGS) | self._rules())
        self._add_settings(self.sieve.read(f"{self.directory}/settings.json", rule))
        trust = self.sieve.read(f"{self.directory}/trustedFolders.json", self._trust, guards=False)
        self.add_document(f"{self.inside}/trustedFolders.json", trust)
        self.files.add(f"{self.directory}/keybindings.json")
        self.files.add(f"{self.directory}/mcp-server-enablement.json", guards=True)
        self.add_folders("policies hooks", guards=True)
        self.add_folders("commands agents skills")
        self.files.add_entries(f"{self.host.home}/.agents/skills")
        if self.host.names(extensions := f"{self.directory}/extensions"):
            self.files.notes.append(f"{extensions} is not brought; install them in the jail")

    def _add_settings(self, users: Table) -> None:
        wanted = laid_over(laid_over(self._defaults, users, _ADDING), _IN_A_JAIL)
        wanted = laid_over(wanted, self._system, _ADDING)
        enforced = {key: wanted[key] for key in _ENFORCED.split() if key in wanted}
        if isinstance(security := enforced.get("security"), dict):  # A login is the jail's own.
            enforced["security"] = {key: security[key] for key in security if key != "auth"}
        enforced = laid_over(enforced, self._system)
        self.documents[f"{self.inside}/settings.json"] = Document(wanted, enforced)
        context = users.get("context")
        names = context.get("fileName", []) if isinstance(context, dict) else []
        if "gemini" in self.draft.profile.settings:
            for name in ("GEMINI.md", *(names if isinstance(names, list) else [names])):
                if str(name).endswith(".md"):
                    self.files.add_instructions(f"{self.directory}/{os.path.basename(name)}")

    def _rules(self) -> dict[str, Rule]:
        sieve, table = self.sieve, self.sieve.table
        tools = each("discoveryCommand callCommand", sieve.program) | {"sandbox": withheld}
        return {
            **each("policyPaths adminPolicyPaths", self._policies),
            "hooks": sieve.program,
            "mcpServers": sieve.servers(_pass_on),
            "tools": table(tools, whole),
            "security": table({"toolSandboxing": withheld}, whole),
            "telemetry": without_text,
        }

    def _policies(self, paths: Any, where: str, must_exist: bool = True) -> list[str]:
        """Bring the policy files at these paths, and give the paths of the copies."""
        copies = []
        for given in map(str, self.sieve.list_of(whole)(paths, where)):
            if not given.startswith(("/", "~/")) or not self.files.may_name_files:
                copies.append(given)
                continue
            path = self.draft.locate(given)
            # Gemini ignores `adminPolicyPaths` while its own directory in /etc has files.
            is_own = within(path, self.directory)
            target = self.files.in_jail(path) if is_own else f"/etc/gemini-policies{path}"
            names = [f"/{name}" for name in self.host.names(path)] or [""]
            brought = [
                self.files.add(path + name, guards=True, target=f"{target}{name}")
                for name in names
                if (path + name).endswith(".toml")
            ]
            if any(brought) or must_exist:
                copies.append(str(target))
        return copies

    def _trust(self, levels: Any, _: str) -> Table:
        """The answer that covers the workspace, without the names of other projects."""
        tops = {
            os.path.dirname(path) if level == "TRUST_PARENT" else path: level
            for path, level in levels.items()
        }
        covering = [top for top in tops if within(self.draft.workspace, top)]
        if not covering:
            return {}
        is_trusted = tops[max(covering, key=len)] in ("TRUST_FOLDER", "TRUST_PARENT")
        return {self.draft.cwd: "TRUST_FOLDER" if is_trusted else "DO_NOT_TRUST"}
