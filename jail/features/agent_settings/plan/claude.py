"""Claude Code's files."""

import re
from typing import Any

from jail.features.agent_settings.bundle import Table
from jail.features.agent_settings.plan import harmless, sieve
from jail.features.agent_settings.plan.agent import Agent
from jail.features.agent_settings.plan.sieve import Rule, each, irrelevant, whole, withheld
from jail.plan.rules import moved
from jail.plan.system import HOME

_SETTINGS = """
$schema advisorModel agent allowedHttpHookUrls allowedMcpServers askUserQuestionTimeout attribution
autoCompactWindow autoMode autoUpdatesChannel availableModels claudeMdExcludes companyAnnouncements
defaultShell deniedMcpServers disableAutoMode disableDeepLinkRegistration disabledMcpjsonServers
editorMode effortLevel enabledMcpjsonServers enabledPlugins fallbackModel forceLoginMethod
forceLoginOrgUUID httpHookAllowedEnvVars language model modelOverrides modelSettings outputStyle
plansDirectory preferredNotifChannel skillOverrides spinnerTipsOverride spinnerVerbs teammateMode
theme tui viewMode voice worktree
"""
_PROGRAMS = "hooks statusLine subagentStatusLine fileSuggestion"
_LOGIN_HELPERS = "apiKeyHelper awsAuthRefresh awsCredentialExport gcpAuthRefresh otelHeadersHelper"
_ENFORCED = """
permissions hooks disableAllHooks disableAutoMode autoMode allowedMcpServers deniedMcpServers
disabledMcpjsonServers allowedHttpHookUrls
"""
# Of ~/.claude.json, which is mostly the account, caches and each project's history.
_PREFERENCES = """
theme editorMode verbose autoCompactEnabled preferredNotifChannel lastOnboardingVersion
lastReleaseNotesSeen shiftEnterKeyBindingInstalled respectGitignore showTurnDuration
"""
_OF_A_PROJECT = """
hasTrustDialogAccepted hasCompletedProjectOnboarding enabledMcpjsonServers disabledMcpjsonServers
disabledMcpServers
"""
_KEY, _KEY_END = "ANTHROPIC_API_KEY", 20  # It knows a key by that many of its last characters.


class Claude(Agent):
    name, policy_directory = "claude", "/etc/claude-code"

    def find_directory(self) -> str:
        return self.moved_by("CLAUDE_CONFIG_DIR") or f"{self.host.home}/.claude"

    def add_policy(self) -> None:
        top = self.policy_directory
        drop_ins = self.host.names(folder := f"{top}/managed-settings.d")
        paths = [f"{folder}/{n}" for n in drop_ins if n.endswith(".json") and n[0] != "."]
        rule = self.sieve.table(self._rules() | {"managedMcpServers": self._servers()}, whole)
        for path in (f"{top}/managed-settings.json", *paths):
            self.policy[path] = policy = self.sieve.read(path, rule)
            if isinstance(box := policy.get("sandbox"), dict) and box.get("enabled"):
                self.draft.warnings.append(
                    f"{path} turns on Claude Code's own sandbox, which cannot start in a jail, "
                    "so its commands may fail"
                )
        servers = f"{top}/managed-mcp.json"
        if self.host.resolve(servers).is_file:  # Even an empty one forbids all other servers.
            self.policy[servers] = {"mcpServers": {}} | self._server_file(servers)
        self.files.add_instructions(f"{top}/CLAUDE.md")
        for name in ("rules", "skills", "agents", "commands"):
            self.files.add_entries(f"{top}/.claude/{name}")

    def add_users(self) -> None:
        rule = self.sieve.table(each(_SETTINGS) | self._rules() | {"sandbox": withheld})
        settings = self.sieve.read(f"{self.directory}/settings.json", rule)
        self.add_document(f"{self.inside}/settings.json", settings, _ENFORCED)
        self.add_document(f"{HOME}/.claude.json", self._state())
        self.files.add_instructions(f"{self.directory}/CLAUDE.md")
        self.files.add(f"{self.directory}/keybindings.json")
        self.add_folders("hooks", guards=True)
        self.add_folders("rules commands agents output-styles themes skills")
        self._add_plugins()

    def _rules(self) -> dict[str, Rule]:
        table = self.sieve.table
        lists = each("deny ask", self._with_host_paths) | {"allow": self._allowed}
        marketplace = table({"source": self._source})
        return {
            **each(_PROGRAMS, self.sieve.program),
            **each(_LOGIN_HELPERS, withheld),
            "env": self.sieve.variables,
            "permissions": table(lists, whole),
            "extraKnownMarketplaces": table({}, marketplace),
            "pluginConfigs": sieve.without_text,
        }

    def _with_host_paths(self, rules: Any, where: str) -> list[Any]:
        """In the jail `~` is another directory, and the workspace may have another path."""
        result = self.sieve.list_of(whole)(rules, where)
        for rule in list(result):
            if match := re.fullmatch(r"(Read|Edit|Write)\((~|/)(/.*)\)", str(rule)):
                path = self.host.home + match[3] if match[2] == "~" else match[3]
                paths = (path, moved(path, self.draft.workspace, self.draft.cwd))
                result += (twin for p in paths if (twin := f"{match[1]}(/{p})") not in result)
        return list(result)

    def _allowed(self, rules: Any, where: str) -> list[Any]:
        """Claude Code saves an approved command whole, with any token in it."""

        def allowed(rule: Any, _: str) -> Any:
            if not harmless.is_words(str(rule).partition("(")[2].removesuffix(")")):
                raise sieve.Withheld
            return rule

        return self._with_host_paths(self.sieve.list_of(allowed)(rules, where), where)

    def _servers(self) -> Rule:
        return self.sieve.servers(lambda server, name: None)  # They inherit its variables.

    def _server_file(self, path: str) -> Table:
        """A plugin's may hold its servers bare."""
        bare = self._servers()
        keyed = self.sieve.table({"mcpServers": bare})
        return self.sieve.read(path, lambda t, at: (keyed if "mcpServers" in t else bare)(t, at))

    def _state(self) -> Table:
        table, servers = self.sieve.table, {"mcpServers": self._servers()}
        project = table(each(_OF_A_PROJECT) | servers, irrelevant)
        known = each(_PREFERENCES) | servers | {"customApiKeyResponses": self._answer_about_key}
        known["projects"] = lambda all, at: table({}, project)(self.for_this_project(all), at)
        path = f"{self.moved_by('CLAUDE_CONFIG_DIR') or self.host.home}/.claude.json"
        state = self.sieve.read(path, table(known, irrelevant), guards=False)
        return state | {"hasCompletedOnboarding": True}

    def _answer_about_key(self, answers: Any, _: str) -> Table:
        """Whether to use the key, as the user answered on the host, for its placeholder."""
        key, placeholder = self.host.variable(_KEY), self.draft.fixed_variables.get(_KEY)
        if key and placeholder and isinstance(answers, dict):
            for answer in ("approved", "rejected"):
                if isinstance(ends := answers.get(answer), list) and key[-_KEY_END:] in ends:
                    return {answer: [placeholder[-_KEY_END:]]}
        raise sieve.Irrelevant

    def _source(self, source: Any, where: str) -> Any:
        """Where a marketplace comes from. Its address may hold a login."""
        if isinstance(source, dict) and "url" in source:
            url = str(source["url"])
            sieve.address(re.sub(r"^(ssh://)?git@([^:/]+)[:/]", r"ssh://\2/", url), where)
        known = each("source repo ref sha path url package") | {"headers": self.sieve.headers}
        return self.sieve.table(known)(source, where)

    def _add_plugins(self) -> None:
        """Those that the user installed for every project or for this one, without their data."""
        table, top = self.sieve.table, f"{self.directory}/plugins"
        known = {"plugins": table({}, self._installs)}
        installed = self.sieve.read(f"{top}/installed_plugins.json", table(known), guards=False)
        if installed.get("plugins"):
            path = f"{top}/known_marketplaces.json"
            markets = self.sieve.read(path, table({}, self._marketplace), guards=False)
            self.add_document(f"{self.inside}/plugins/installed_plugins.json", installed)
            self.add_document(f"{self.inside}/plugins/known_marketplaces.json", markets)

    def _installs(self, installs: Any, where: str) -> list[Table]:
        kept = []
        for install in self.sieve.list_of(self.sieve.table({}, whole))(installs, where):
            if install.get("projectPath", self.draft.workspace) == self.draft.workspace:
                path = self._in_plugins(install.get("installPath"))
                if not self.files.add(path):
                    raise sieve.Withheld
                inside = self.files.in_jail(path)
                self.add_document(f"{inside}/.mcp.json", self._server_file(f"{path}/.mcp.json"))
                kept.append(install | {"installPath": inside})
        if not kept:
            raise sieve.Irrelevant
        return kept

    def _marketplace(self, entry: Any, where: str) -> Table:
        known = each("lastUpdated installLocation") | {"source": self._source}
        kept: Table = self.sieve.table(known)(entry, where)
        if "source" not in kept:
            raise sieve.Irrelevant
        path = self._in_plugins(kept.get("installLocation"))
        self.files.add(path if self.host.resolve(path).is_file else f"{path}/.claude-plugin")
        return kept | {"installLocation": self.files.in_jail(path), "autoUpdate": False}

    def _in_plugins(self, path: object) -> str:
        pattern = rf"{re.escape(self.directory)}/plugins/(cache|marketplaces)(/[^./\0][^/\0]*)+"
        if not (isinstance(path, str) and re.fullmatch(pattern, path)):
            raise sieve.Withheld
        return path
