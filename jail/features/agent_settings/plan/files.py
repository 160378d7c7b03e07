"""Choosing which of an agent's files on the host get a copy in the jail."""

import contextlib
import os
import re
import shlex
import stat
from collections.abc import Iterator

from jail.errors import SetupError
from jail.features.agent_settings import formats
from jail.features.agent_settings.bundle import MAX_FILE, Table
from jail.plan import host_links, untrusted
from jail.plan.host import Resolved
from jail.plan.planner import JailDraft
from jail.plan.rules import Rank, ancestors, decide, within
from jail.plan.system import HOME
from jail.policy import secret_names

MAX_FILES, MAX_BYTES = 5000, 128 << 20  # For one agent.
MAX_IN_TREE = 2000  # For one skill or plugin.
_MAX_DEPTH = 32
_MAX_SETTINGS = 64 << 20  # Claude Code once kept each project's history in ~/.claude.json.
_PATH = r"[^\s\"'`;|&()<>\0]+"
_SCRIPTS = (".sh", ".bash", ".zsh", ".py", ".js", ".mjs", ".cjs", ".ts", ".rb", ".pl", ".md")
_AFTER_INTERPRETER = r"\b(sh|bash|zsh|python[\d.]*|node|bun|tsx|ruby|perl|run)( +-\S+)* +[\"']?$"


class _TooMuch(Exception):
    pass


class Files:
    """`places` maps the agent's directories on the host to those in the jail."""

    def __init__(self, draft: JailDraft, places: dict[str, str]) -> None:
        self._draft, self._host, self._places = draft, draft.host, places
        self._own = {self._host.resolve(place).path for place in places}
        self._own.add(self._host.resolve(f"{self._host.home}/.claude.json").path)
        self.copies: dict[str, str] = {}  # From the path in the jail to that on the host.
        self.notes: list[str] = []
        self._count = self._bytes = self._most = 0
        self._taken = {*host_links.to_grants(draft, draft.settled), *draft.files} - {HOME}
        self.may_name_files = True

    def in_jail(self, path: str) -> str | None:
        """Where the copy of a host's path belongs."""
        for place, inside in (*self._places.items(), (self._host.home, HOME)):
            if within(path, place):
                return inside + path.removeprefix(place)
        return None

    def is_free(self, inside: str) -> bool:
        """A grant of the user's own files goes before their copies."""
        rule = decide(self._draft.settled, inside)
        is_home = rule is not None and rule.path == HOME
        return is_home and self._taken.isdisjoint((inside, *ancestors(inside)))

    def _find(self, path: str, guards: bool) -> Resolved | None:
        """None if it is absent, hidden or untrusted. Without one that `guards`, no jail starts."""
        draft, found = self._draft, self._host.resolve(path)
        rule = decide(draft.settled, found.path)
        if (
            rule
            and not rule.visible
            and not (rule.rank == Rank.SAFEGUARD and rule.path in self._own)
        ):
            return None
        inside = self.in_jail(path) or ""
        is_users = self._is_agents(path) or within(path, f"{self._host.home}/.agents")
        if is_users and within(inside, HOME) and not self.is_free(inside):
            if found.mode and not self._is_visible(path):
                self.notes.append(f"{path} is not brought, as a link to a grant is in its way")
            return None
        link = draft.planted_link(found)
        is_seen_anyway = draft.is_workspace_or_writable(found.path)
        if not found.mode or draft.is_trusted(found) or (is_seen_anyway and not link):
            return found if found.mode else None
        tree = draft.earlier_tree(found)
        why = untrusted.reason(tree) if tree else f"jailed code could have made the link {link}"
        if guards:
            raise SetupError(f"cannot bring the agent's rules from {path}: {why}")
        self.notes.append(f"{path} is not brought: {why}")
        return None

    @contextlib.contextmanager
    def reading(self, path: str, *, guards: bool) -> Iterator[Table]:
        """A file of settings. Meanwhile, one that a jail can write earns no file by naming it."""
        found = self._find(path, guards)
        data = self._host.read(found.path, _MAX_SETTINGS + 1) if found else b""
        try:
            if found and found.path in self._host.barred:
                raise ValueError("permission denied")
            if len(data) > _MAX_SETTINGS:
                raise ValueError("it is larger than the limit of 64 MiB")
            table = formats.parse(path, data)
        except ValueError as error:
            raise SetupError(
                f"cannot read the agent's settings in {path}: {error}\n"
                "mend that file; without it, the agent would lose its rules"
            ) from None
        outer = self.may_name_files
        self.may_name_files = outer and (found is None or self._draft.is_trusted(found))
        try:
            yield table
        finally:
            self.may_name_files = outer

    def add_entries(self, directory: str, *, guards: bool = False) -> None:
        """Each skill, command or rule in `directory`. Any of them may be a link."""
        if self._find(directory, guards):
            for name in self._names(directory):
                self.add(f"{directory}/{name}", guards=guards)

    def add(self, path: str, *, guards: bool = False, target: str | None = None) -> bool:
        """A file or a tree, whole or not at all."""
        found, target = self._find(path, guards), target or self.in_jail(path)
        if found is None or target is None:
            return False
        spent = self._count, self._bytes
        self._most = min(MAX_FILES, self._count + MAX_IN_TREE)
        try:
            self.copies |= dict(self._walk(found, target, found.path, 0))
        except _TooMuch:
            self._count, self._bytes = spent
            problem = (
                f"{path} is not brought, as it passes a limit ({MAX_IN_TREE} files in it, "
                f"{MAX_FILE >> 20} MiB a file, {MAX_FILES} files or {MAX_BYTES >> 20} MiB in all); "
                f"--read {shlex.quote(path)} shows it whole"
            )
            if guards:
                raise SetupError(problem) from None
            self.notes.append(problem)
            return False
        return True

    def _names(self, directory: str) -> list[str]:
        """Hidden names stay outside: `.env` and `.git` hold tokens."""
        names = self._host.names(directory, MAX_FILES + 1)
        return [name for name in names if name == ".claude-plugin" or not name.startswith(".")]

    def _walk(
        self, found: Resolved, target: str, top: str, depth: int
    ) -> Iterator[tuple[str, str]]:
        self._count += 1
        if self._count > self._most or depth > _MAX_DEPTH:
            raise _TooMuch
        if found.is_file:
            self._host.read(found.path, 0)  # So that the plan goes stale when it changes.
            size = self._host.machine.lstat(found.path).st_size
            self._bytes += size
            if size > MAX_FILE or self._bytes > MAX_BYTES:
                raise _TooMuch
            if found.path in self._host.barred:
                self.notes.append(f"{found.path} is not brought: permission denied")
            else:
                yield target, found.path
        for name in self._names(found.path) if found.is_dir else ():
            if child := self._child(f"{found.path}/{name}", top):
                yield from self._walk(child, f"{target}/{name}", top, depth + 1)

    def _child(self, path: str, top: str) -> Resolved | None:
        """A stranger may have written a skill, so a link in one reaches nothing new."""
        if secret_names.of_path(path):
            self.notes.append(f"{path} is not brought, as it has the name of a secret")
            return None
        if stat.S_ISLNK(self._host.mode(path)):
            found = self._host.resolve(path)
            is_inside = within(found.path, top) and "/." not in found.path.removeprefix(top)
            if within(path, found.path):
                return None
            if not (is_inside or self._is_visible(found.path)):
                self.notes.append(f"{path} is not brought, as that link leads out of {top}")
                return None
        return self._find(path, guards=False)

    def _is_visible(self, path: str) -> bool:
        rule = decide(self._draft.settled, self._host.resolve(path).path)
        return bool(rule and rule.from_host)

    def add_instructions(self, path: str) -> None:
        """With the Markdown files that it imports by `@PATH`."""
        if self.in_jail(path) in self.copies or not self.add(path):
            return
        if self._draft.is_trusted(self._host.resolve(path)):
            text = os.fsdecode(self._host.read(path, MAX_FILE))
            for name in re.findall(rf"(?:^|[\s\ufeff])@({_PATH}\.md)\b", text):
                named = self._draft.locate(name) if name.startswith("~/") else name
                named = os.path.normpath(os.path.join(os.path.dirname(path), named))
                if self._host.resolve(named).is_file and not self._is_visible(named):
                    self.add_instructions(named)

    def with_scripts(self, command: str) -> str:
        """Bring the scripts that a hook's command runs, and have it name their copies."""

        def bring(match: re.Match[str]) -> str:
            spelled = match[0]
            path = os.path.normpath(self._host.home + match[2] if match[1] else spelled)
            found, is_alone = self._host.resolve(path), spelled == command
            is_run = re.search(_AFTER_INTERPRETER, command[: match.start()][-200:]) or is_alone
            is_script = path.endswith(_SCRIPTS) and (is_run or found.is_program)
            is_script = is_script or (found.is_program and self._is_agents(path))
            is_wanted = is_script and found.is_file and self.may_name_files
            if is_wanted and not self._is_visible(path) and self.add(path):
                return self._respelled(match, path)
            return self._respelled(match, path) if self._is_agents(path) else spelled

        return re.sub(rf"(?<![\w/.:}}])(~|\$HOME\"?|\$\{{HOME\}}\"?)?(/{_PATH})", bring, command)

    def _respelled(self, match: re.Match[str], path: str) -> str:
        inside = self.in_jail(path) or path
        return match[1] + inside.removeprefix(HOME) if match[1] else inside

    def _is_agents(self, path: str) -> bool:
        return any(within(path, place) for place in self._places)

    def server_word(self, word: str) -> str:
        """A server elsewhere in the user's home needs more than one file, so it needs a grant."""
        if self._is_agents(word):
            return self.with_scripts(word)
        is_path = within(word, self._host.home) and self._host.resolve(word).mode
        if is_path and not self._is_visible(word):
            self.notes.append(f"an MCP server names {word}, which the jail has only with --read")
        return word
