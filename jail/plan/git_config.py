"""Git's configuration files, as the host's git parses them.

Git gets their bytes on stdin, outside any repository, and follows no include. So a hostile file
cannot make it run a program, open a FIFO or read without end, and the `Host` knows of every read.
"""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jail.plan import programs
from jail.plan.draft import Draft

MAX_SIZE = 1 << 20
_MAX_TOTAL_SIZE = 8 << 20
_MAX_FILES = 1024
_MAX_INCLUDE_DEPTH = 10  # Git's own limit.
_PATIENCE = 10.0  # Seconds, for all that one reader asks.
_MAX_CACHED = 512
_MAX_CACHED_SIZE = 1 << 16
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
    file: str

    @property
    def is_include(self) -> bool:
        return self.key == "include.path" or self.is_conditional_include

    @property
    def is_conditional_include(self) -> bool:
        return self.key.startswith("includeif.") and self.key.endswith(".path")


class Answer(NamedTuple):
    succeeded: bool
    output: bytes


def is_true(value: str) -> bool:
    return value.lower() not in ("", "0", "false", "no", "off")


def pairs(output: bytes) -> Iterator[tuple[str, str]]:
    """The keys and values in the output of `git config -z --list`."""
    for entry in os.fsdecode(output).split("\0")[:-1]:
        key, has_value, value = entry.partition("\n")
        yield key, value if has_value else "true"


class Reader:
    """Reads configuration files with as few git processes as it can."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._files: dict[str, Pairs] = {}
        self._bytes_left, self._seconds_left = _MAX_TOTAL_SIZE, _PATIENCE
        self.unread: list[str] = []  # Files that passed a bound, or that no git was there to parse.

    def program(self) -> str | None:
        """The host's git, from a place that no jail could write."""
        found = programs.which(self._draft, "git", programs.trusted_path(self._draft))
        return next((git.path for _, git in found), None)

    def ask(
        self, arguments: Sequence[str], env: Mapping[str, str], stdin: bytes = b""
    ) -> Answer | None:
        """Run git in the root directory. None if there is no git, or it did not finish in time."""
        git = self.program()
        if git is None or self._seconds_left <= 0:
            return None
        import subprocess

        began = time.monotonic()
        try:
            done = subprocess.run(
                [git, *arguments],
                cwd="/",
                env=env,
                input=stdin,
                capture_output=True,
                timeout=self._seconds_left,
            )
        except subprocess.TimeoutExpired:
            return None
        finally:
            self._seconds_left -= time.monotonic() - began
        return Answer(done.returncode == 0, done.stdout)

    def load(self, files: Iterable[str]) -> None:
        """Parse `files` and all that they include, with one process for each level of includes."""
        for _ in range(_MAX_INCLUDE_DEPTH + 1):
            contents = {file: self._read(file) for file in files if file not in self._files}
            parsed = self._parse(set(contents.values()))
            for file, content in contents.items():
                self._files[file] = parsed.get(content, ())
                if content not in parsed:
                    self.unread.append(file)
            includes = [s for file in contents for s in self.own(file) if s.is_include]
            files = [self.included(setting) for setting in includes[:_MAX_FILES]]
            self.unread += dict.fromkeys(setting.file for setting in includes[_MAX_FILES:])

    def own(self, file: str) -> list[Setting]:
        """The settings of one loaded file, without those that it includes."""
        return [Setting(key, value, file) for key, value in self._files.get(file, ())]

    def settings(self, files: Sequence[str]) -> list[Setting]:
        """All that `files` can set, in git's order, as if every `includeIf` held."""
        self.load(files)
        seen: set[str] = set()
        return [setting for file in files for setting in self._expanded(file, seen, 0)]

    def _expanded(self, file: str, seen: set[str], depth: int) -> Iterator[Setting]:
        if file in seen or depth > _MAX_INCLUDE_DEPTH:
            return
        seen.add(file)
        for setting in self.own(file):
            yield setting
            if setting.is_include:
                yield from self._expanded(self.included(setting), seen, depth + 1)

    def included(self, setting: Setting) -> str:
        return self.path(setting.value, os.path.dirname(setting.file))

    def path(self, value: str, start: str) -> str:
        """A value that git takes for a path, as an absolute one."""
        if value.startswith("%(prefix)/"):
            prefix = os.path.dirname(os.path.dirname(self.program() or "/usr/bin/git"))
            return os.path.join(prefix, value.removeprefix("%(prefix)/"))
        if value == "~" or value.startswith("~/"):
            return self._draft.host.home + value[1:]
        return os.path.join(start, os.path.expanduser(value))

    def _read(self, file: str) -> bytes:
        is_allowed = self._bytes_left > 0 and len(self._files) < 4 * _MAX_FILES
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
        arguments = ["config", "--file", "-", "--no-includes", "-z", "--list"]
        answer = self.ask(arguments, _NO_CONFIGURATION, text)
        files: list[list[tuple[str, str]]] = []
        for key, value in pairs(answer.output if answer else b""):
            if key == f"{section}.begins":
                files.append([])
            elif files:
                files[-1].append((key, value))
        return [tuple(file) for file in files]
