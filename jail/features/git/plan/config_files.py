"""Git's configuration files, as the host's git parses them.

Git gets their bytes on stdin, outside any repository, and follows no include. So a hostile file
cannot make it run a program, open a FIFO or read without end, and the `Host` knows of every read.
"""

import contextlib
import functools
import os
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jail.features.git.storage.settings import is_include, is_true, split_setting
from jail.plan import programs
from jail.plan.draft import Draft
from jail.plan.host import Host
from jail.plan.machine import Answer

MAX_SIZE = 1 << 20
_MAX_TOTAL_SIZE = 2 << 20
_MAX_FILES = 1024
MAX_INCLUDE_DEPTH = 10  # Git's own limit.
_PATIENCE = 10.0  # Seconds, for all that one reader asks.
_MAX_CACHED = 512
_MAX_CACHED_SIZE = 1 << 16
_LIST = ("config", "--file", "-", "--no-includes", "-z", "--list")
_NO_CONFIGURATION = {
    "GIT_DIR": "/dev/null",
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_GLOBAL": "/dev/null",
}

Pairs = tuple[tuple[str, str], ...]
_parsed: dict[bytes, Pairs] = {}


class Setting(NamedTuple):
    key: str  # As git prints it: only a subsection keeps its case.
    value: str
    file: str  # Empty for a setting from a variable.

    @property
    def is_include(self) -> bool:
        return is_include(self.key)

    @property
    def is_conditional_include(self) -> bool:
        return is_include(self.key) and self.key != "include.path"


def outer_files(host: Host, git: str | None) -> list[str]:
    """The system and global files that the caller's git reads, in its order."""
    files = []
    if not is_true(host.variable("GIT_CONFIG_NOSYSTEM") or ""):
        files.append(host.variable("GIT_CONFIG_SYSTEM") or system_file(git))
    named = host.variable("GIT_CONFIG_GLOBAL")
    files += default_global_files(host) if named is None else [named]
    return [file for file in files if file.startswith("/")]


def default_global_files(host: Host) -> list[str]:
    return [f"{host.config_home}/git/config", f"{host.home}/.gitconfig"]


def system_file(git: str | None) -> str:
    prefix = os.path.dirname(os.path.dirname(git or "/usr/bin/git"))
    if prefix in ("/usr", "/") or prefix.startswith(("/nix/", "/gnu/")):
        return "/etc/gitconfig"
    return f"{prefix}/etc/gitconfig"


def from_variables(host: Host) -> list[Setting]:
    """The settings in the caller's environment, where `git -c` also puts them."""
    count, found = host.variable("GIT_CONFIG_COUNT") or "", []
    for number in range(min(int(count), _MAX_FILES) if count.isdecimal() else 0):
        key, value = (host.variable(f"GIT_CONFIG_{part}_{number}") for part in ("KEY", "VALUE"))
        found.append((key or "", value or ""))
    with contextlib.suppress(ValueError):
        for word in shlex.split(host.variable("GIT_CONFIG_PARAMETERS") or ""):
            key, has_value, value = word.partition("=")
            found.append((key, value if has_value else "true"))
    return [Setting(_canonical(key), value, "") for key, value in found if "." in key]


def _canonical(key: str) -> str:
    section, *subsection, name = key.split(".")
    return ".".join([section.lower(), *subsection, name.lower()])


class Reader:
    """Reads configuration files with as few git processes as it can."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._files: dict[str, Pairs] = {}
        self._bytes_left, self._seconds_left = _MAX_TOTAL_SIZE, _PATIENCE
        self._includes_left = _MAX_FILES
        self.unread: list[str] = []  # Files that passed a bound, or that no git was there to parse.

    @functools.cached_property
    def program(self) -> str | None:
        """The host's git, from a place that no jail could write."""
        found = programs.which(self._draft, "git", programs.trusted_path(self._draft))
        return next((git.path for _, git in found), None)

    def ask(
        self, arguments: Sequence[str], env: Mapping[str, str], stdin: bytes = b""
    ) -> Answer | None:
        """Run git in the root directory. None if there is no git, or it did not finish in time."""
        git = self.program
        if git is None or self._seconds_left <= 0:
            return None
        began = time.monotonic()
        answer = self._draft.host.machine.run([git, *arguments], env, stdin, self._seconds_left)
        self._seconds_left -= time.monotonic() - began
        return answer

    def load(self, files: Iterable[str]) -> None:
        """Parse `files` and all that they include, with one process for each level of includes."""
        for _ in range(MAX_INCLUDE_DEPTH + 1):
            contents = {file: self._read(file) for file in files if file not in self._files}
            parsed = self._parse(set(contents.values()))
            for file, content in contents.items():
                self._files[file] = parsed.get(content, ())
                if content not in parsed:
                    self.unread.append(file)
            includes = [s for file in contents for s in self.own(file) if s.is_include]
            allowed = self._includes_left
            files = [self.included(setting) for setting in includes[:allowed]]
            self._includes_left -= len(files)
            self.unread += dict.fromkeys(setting.file for setting in includes[allowed:])
            if not files:
                return

    def own(self, file: str) -> list[Setting]:
        """The settings of one loaded file, without those that it includes."""
        return [Setting(key, value, file) for key, value in self._files.get(file, ())]

    def settings(self, files: Sequence[str]) -> list[Setting]:
        """All that `files` can set, in git's order, as if every `includeIf` held."""
        self.load(files)
        seen: dict[str, int] = {}
        return [setting for file in files for setting in self._expanded(file, seen, 0)]

    def _expanded(self, file: str, seen: dict[str, int], depth: int) -> Iterator[Setting]:
        if depth >= seen.get(file, MAX_INCLUDE_DEPTH + 1):
            return
        seen[file] = depth
        for setting in self.own(file):
            yield setting
            if setting.is_include:
                yield from self._expanded(self.included(setting), seen, depth + 1)

    def included(self, setting: Setting) -> str:
        return self.path(setting.value, os.path.dirname(setting.file) or "/")

    def path(self, value: str, start: str) -> str:
        """A value that git takes for a path, as an absolute one."""
        if value.startswith("%(prefix)/"):
            prefix = os.path.dirname(os.path.dirname(self.program or "/usr/bin/git"))
            return os.path.join(prefix, value.removeprefix("%(prefix)/"))
        if value == "~" or value.startswith("~/"):
            return self._draft.host.home + value[1:]
        return os.path.join(start, os.path.expanduser(value))

    def _read(self, file: str) -> bytes:
        is_allowed = self._bytes_left > 0
        content = self._draft.host.read(file, MAX_SIZE + 1 if is_allowed else 1)
        self._bytes_left -= len(content)
        if content and (len(content) > MAX_SIZE or not is_allowed):
            self.unread.append(file)
            return b""
        return content.removeprefix(b"\xef\xbb\xbf")  # Git skips this mark only at the very start.

    def _parse(self, contents: set[bytes]) -> dict[bytes, Pairs]:
        known: dict[bytes, Pairs] = {b"": ()}
        for content in contents:
            with contextlib.suppress(KeyError):
                known[content] = _parsed[content]
        pending = sorted(contents - known.keys())
        while pending and (results := self._parse_together(pending)):
            known.update(zip(pending, results, strict=False))
            pending = pending[len(results) :]
        if len(_parsed) > _MAX_CACHED:
            _parsed.clear()
        _parsed.update(item for item in known.items() if len(item[0]) <= _MAX_CACHED_SIZE)
        return known

    def _parse_together(self, contents: list[bytes]) -> list[Pairs]:
        """The settings of each file, up to the first syntax error, at which git stops."""
        section = f"file{os.urandom(8).hex()}"  # No file can forge the line that parts them.
        text = b"".join(f"\n\n[{section}]\nbegins\n".encode() + content for content in contents)
        answer = self.ask(_LIST, _NO_CONFIGURATION, text)
        files: list[list[tuple[str, str]]] = []
        entries = os.fsdecode(answer.output).split("\0")[:-1] if answer else []
        for key, value in map(split_setting, entries):
            if key == f"{section}.begins":
                files.append([])
            elif files:
                files[-1].append((key, value))
        return [tuple(file) for file in files]
