"""Codex CLI's files."""

import os
import re
from typing import Any

from jail.features.agent_settings.bundle import Document, Table
from jail.features.agent_settings.plan.agent import Agent
from jail.features.agent_settings.plan.sieve import (
    Irrelevant,
    Rule,
    address,
    each,
    irrelevant,
    whole,
    withheld,
    without_text,
)
from jail.plan.rules import within

_SETTINGS = """
approval_policy approvals_reviewer apps auto_review compact_prompt developer_instructions
file_opener forced_chatgpt_workspace_id forced_login_method history instructions memories model
model_auto_compact_token_limit_scope model_provider model_reasoning_effort model_reasoning_summary
model_verbosity notice oss_provider personality plan_mode_reasoning_effort profile
project_doc_fallback_filenames project_root_markers review_model service_tier tools tui web_search
"""
_PROGRAMS = "agents notify skills"
_OWN_SANDBOX = "sandbox_mode sandbox_workspace_write default_permissions permissions"
# The profile sets these, or they name places that the jail does not have.
_OF_THE_HOST = """
check_for_update_on_startup analytics feedback cli_auth_credentials_store
mcp_oauth_credentials_store sqlite_home log_dir
"""
_OF_A_PROVIDER = "name env_key env_key_instructions env_http_headers wire_api"
_ENFORCED = "approval_policy approvals_reviewer hooks shell_environment_policy web_search"


def _pass_on(server: Table, name: str) -> None:
    if isinstance(names := server.get("env_vars", []), list) and name not in names:
        server["env_vars"] = [*names, name]


class Codex(Agent):
    name, policy_directory = "codex", "/etc/codex"

    def find_directory(self) -> str:
        return self.moved_by("CODEX_HOME") or f"{self.host.home}/.codex"

    def add_policy(self) -> None:
        top, table = self.policy_directory, self.sieve.table
        rules = {
            "config.toml": table(self._rules() | self._giving_way(), whole),  # Only defaults.
            "managed_config.toml": table(self._rules(), whole),
            "requirements.toml": table(each("hooks", self.sieve.program), whole),
            "hooks.json": self.sieve.program,
        }
        for name, rule in rules.items():
            self.policy[f"{top}/{name}"] = self.sieve.read(f"{top}/{name}", rule)
        self.files.add_entries(f"{top}/rules", guards=True)
        self.files.add_entries(f"{top}/skills")

    def add_users(self) -> None:
        known = each(_SETTINGS) | self._rules() | self._giving_way()
        known["profiles"] = self.sieve.table({}, rule := self.sieve.table(known))
        names = self.host.names(self.directory)
        for name in ("config.toml", *(n for n in names if n.endswith(".config.toml"))):
            settings = self.sieve.read(f"{self.directory}/{name}", rule)
            self.add_document(f"{self.inside}/{name}", settings, _ENFORCED)
        hooks = self.sieve.read(f"{self.directory}/hooks.json", self.sieve.program)
        self.add_document(f"{self.inside}/hooks.json", hooks, "hooks")
        for name in self.host.names(f"{self.directory}/agents"):  # Each is a layer of settings.
            if name.endswith(".toml"):
                subagent = self.sieve.table(known | each("name description nickname_candidates"))
                settings = self.sieve.read(
                    f"{self.directory}/agents/{name}", subagent, guards=False
                )
                self.add_document(f"{self.inside}/agents/{name}", settings)
        for name in ("AGENTS.md", "AGENTS.override.md"):
            self.files.add_instructions(f"{self.directory}/{name}")
        self.add_folders("rules hooks", guards=True)
        self.add_folders("prompts skills")
        self.files.add_entries(f"{self.host.home}/.agents/skills")
        self._log_in()

    def _rules(self) -> dict[str, Rule]:
        """For the keys that can hold a token, or tell of other projects."""
        sieve, table = self.sieve, self.sieve.table
        provider = each(_OF_A_PROVIDER) | {"base_url": address, "http_headers": sieve.headers}
        provider["query_params"] = table(each("api-version"))
        project = table({}, table(each("trust_level")))
        return {
            **each(_PROGRAMS, sieve.program),
            **each("openai_base_url chatgpt_base_url", address),
            "hooks": table({"state": self._approved_hooks}, sieve.program),
            "model_instructions_file": self._instructions,
            "mcp_servers": sieve.servers(_pass_on),
            "model_providers": table({}, table(provider)),
            "shell_environment_policy": table({"set": sieve.variables}, whole),
            "projects": lambda all, at: project(self.for_this_project(all), at),
            **each("otel marketplaces profiles", without_text),
        }

    def _approved_hooks(self, state: Any, where: str) -> Table:
        """Each key starts with the path of the hook's file, which may be another project's."""
        places = {self.directory: self.inside, self.draft.workspace: self.draft.cwd}
        return {
            inside + key.removeprefix(place): answer
            for key, answer in self.sieve.table({}, whole)(state, where).items()
            for place, inside in places.items()
            if within(key, place)
        }

    def _instructions(self, given: Any, where: str) -> Any:
        path = os.path.join(self.directory, re.sub("^~(?=/)", lambda _: self.host.home, str(given)))
        path = os.path.normpath(path)
        if self.files.may_name_files and self.host.resolve(path).is_file and self.files.add(path):
            return self.files.in_jail(path)
        return given

    def _giving_way(self) -> dict[str, Rule]:
        """For the keys that would undo the profile's, without which Codex fails in a jail."""

        def own_sandbox(value: Any, where: str) -> Any:
            if value == "danger-full-access":
                raise Irrelevant
            return withheld(value, where)

        features = self.sieve.table(each("daemon_auto_start plugins", irrelevant))
        return (
            each(_OWN_SANDBOX, own_sandbox)
            | each(_OF_THE_HOST, irrelevant)
            | {"features": features}
        )

    def _log_in(self) -> None:
        """As `codex login --with-api-key` would, with the placeholder."""
        if placeholder := self.draft.fixed_variables.get("OPENAI_API_KEY"):
            login = {"auth_mode": "apikey", "OPENAI_API_KEY": placeholder}
            self.documents[f"{self.inside}/auth.json"] = Document(login, {}, only_if_absent=True)
