"""Taking from a file of settings what is known to hold no token, and noting the rest."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jail.features.agent_settings.bundle import Table
from jail.features.agent_settings.plan import harmless
from jail.features.agent_settings.plan.files import Files
from jail.plan import environment, system
from jail.plan.planner import JailDraft

# It gets a value and its dotted key, and gives what comes in. It may raise one of the two below.
Rule = Callable[[Any, str], Any]
# What a server's entry can hold besides a command, an address, variables and headers.
_SERVER_KEYS = """
type cwd description includeTools excludeTools enabled_tools disabled_tools env_vars tools
env_http_headers bearer_token_env_var default_tools_approval_mode scopes authProviderType
"""


class Withheld(Exception):
    """The value stays outside, and the user is told."""


class Irrelevant(Exception):
    """The value stays outside, and nobody would miss it."""


def whole(value: Any, _: str) -> Any:
    return value


def withheld(_: Any, __: str) -> Any:
    raise Withheld


def irrelevant(_: Any, __: str) -> Any:
    raise Irrelevant


def without_text(value: Any, _: str) -> Any:
    """For a key that jail does not know: switches and numbers are no tokens."""
    if any(_texts(value)):
        raise Withheld
    return value


def address(value: Any, _: str) -> Any:
    if not (isinstance(value, str) and harmless.is_address(value)):
        raise Withheld
    return value


def each(names: str, rule: Rule = whole) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


class Sieve:
    """For one agent. Its methods are rules, or make them."""

    def __init__(self, draft: JailDraft, files: Files) -> None:
        self._draft, self._files = draft, files
        self._left_out: list[str] = []

    def read(self, path: str, rule: Rule, *, guards: bool = True) -> Table:
        """What `rule` lets through of a host's file. An absent one is empty."""
        with self._files.reading(path, guards=guards) as table:
            outer, self._left_out = self._left_out, []  # A rule may read another file.
            kept: Table = rule(table, "")
            left_out, self._left_out = self._left_out, outer
        if left_out:
            self._files.notes.append(
                f"not brought from {path}: {', '.join(left_out)}; "
                "docs/coding-agents.md says why, and how to pass what you need"
            )
        return kept

    def _apply(self, rule: Rule, value: Any, where: str) -> Iterator[Any]:
        try:
            yield rule(value, where)
        except Withheld:
            self._left_out.append(where)
        except Irrelevant:
            pass

    def table(self, known: Mapping[str, Rule], others: Rule = without_text) -> Rule:
        def rule(value: Any, where: str) -> Table:
            if not isinstance(value, dict):
                raise Withheld
            return {
                key: kept
                for key, item in value.items()
                for kept in self._apply(known.get(key, others), item, f"{where}.{key}".lstrip("."))
            }

        return rule

    def list_of(self, rule_of_item: Rule) -> Rule:
        def rule(value: Any, where: str) -> list[Any]:
            if not isinstance(value, list):
                raise Withheld
            numbered = ((item, f"{where}[{number}]") for number, item in enumerate(value))
            return [kept for pair in numbered for kept in self._apply(rule_of_item, *pair)]

        return rule

    def has_variable(self, name: str) -> bool:
        """Whether the profile or an option gives the jail this variable."""
        draft = self._draft
        return bool(draft.fixed_variables.get(name)) or name in environment.granted(draft)

    def variables(self, value: Any, where: str) -> Table:
        """The jail's own win, so that no setting undoes its proxy or hides a placeholder."""
        draft = self._draft

        def variable(text: Any, where: str) -> Any:
            name = where.rpartition(".")[2]
            is_own = name in (*system.VARIABLES, *draft.variables) or name.lower().endswith(
                "_proxy"
            )
            if is_own or self.has_variable(name):
                raise Irrelevant
            if not harmless.is_variable(draft.host, name, str(text)):
                raise Withheld
            return text

        kept: Table = self.table({}, variable)(value, where)
        return kept

    def headers(self, value: Any, where: str) -> Any:
        def header(text: Any, _: str) -> Any:
            if not harmless.is_value(self._draft.host, str(text)):
                raise Withheld
            return text

        return self.table(each("Accept Content-Type User-Agent"), header)(value, where)

    def program(self, value: Any, where: str) -> Any:
        """Hooks and their like. A command comes as written, with the scripts that it names."""
        if isinstance(value, dict):
            known = {"url": address, "headers": self.headers, "env": self.variables}
            kept = self.table(known, self.program)(value, where)
            if "url" in value and "url" not in kept:
                raise Irrelevant
            return kept
        if isinstance(value, list):
            return self.list_of(self.program)(value, where)
        return self._files.with_scripts(value) if isinstance(value, str) else value

    def servers(self, pass_on: Callable[[Table, str], None]) -> Rule:
        """MCP servers. `pass_on` has the agent give a server one of the jail's variables."""

        def server(entry: Any, where: str) -> Table:
            if not (isinstance(entry, dict) and self._starts_without_token(entry)):
                raise Withheld
            known = each(_SERVER_KEYS) | each("url httpUrl") | {"env": self.variables}
            known |= each("headers http_headers", self.headers)
            known |= {"command": self._word, "args": self.list_of(self._word)}
            known |= {"oauth": self.table(each("clientId scopes redirectUri"))}
            kept: Table = self.table(known)(entry, where)
            for name in filter(self.has_variable, entry["env"] if "env" in kept else ()):
                pass_on(kept, name)
            return kept

        return self.table({}, server)

    def _word(self, value: Any, _: str) -> str:
        return self._files.server_word(str(value))

    def _starts_without_token(self, entry: Table) -> bool:
        arguments = entry.get("args") or []
        if not isinstance(arguments, list):
            return False
        words = [*str(entry.get("command", "")).split(), *map(str, arguments)]
        urls = (str(entry[key]) for key in ("url", "httpUrl") if key in entry)
        return all(map(harmless.is_address, urls)) and harmless.are_arguments(
            self._draft.host, words
        )
