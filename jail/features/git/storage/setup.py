"""All that is needed to keep a jail's private repositories. It is stored, for after a kill."""

import contextlib
import json
import os
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

from jail.errors import SetupError
from jail.linux import atomic, inodes
from jail.plan.rules import ancestors, deepest, moved, within

VERSION = 1
CHOOSING_SETTINGS = ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")
WAITING = "waiting"  # A file in a store, while something there waits for `jail apply`.
UNFINISHED = "unfinished"  # One that says that a jail ended before all had crossed.


class Setup(NamedTuple):
    state_dir: str
    store: str  # The directory that has the private repositories and the held directories.
    workspace: str
    workspace_in_jail: str
    trees: list[str]  # Outermost directories that the jail writes.
    writable: dict[str, bool]  # By the host's path. The deepest decides.
    hidden: list[str]
    held: list[str]
    mount_points: list[str]  # Those of `held` to make if they are absent.
    git: str | None
    bwrap: str
    env: dict[str, str]  # What chooses the user's own settings.
    account: list[Any] | None  # For --user: uid, gid and groups.
    everywhere: list[list[str]]  # The user's settings that the jail has for the workspace.
    is_lasting: bool  # Whether private settings outlast the last jail, as a home does.
    is_staged: bool = False
    birth: str = ""  # Of the workspace, which another directory may come to replace.
    outside: str | None = None  # The repository of a workspace that is a linked worktree.
    hide_patterns: list[list[str]] = []  # noqa: RUF012  Each with the directory where it starts.
    # Where the jail has each directory of the host's. Empty if hidden. The deepest decides.
    directories: dict[str, str] = {}  # noqa: RUF012
    conditional: list[list[str]] = []  # noqa: RUF012  Those whose `includeIf` its git judges.
    # Whether it lacks the settings in the files at and below each path. The deepest decides.
    hidden_settings: dict[str, bool] = {}  # noqa: RUF012
    granted: list[str] = []  # noqa: RUF012  The host's paths that the user has named.
    url_conditions: list[str] = []  # noqa: RUF012  Of the `hasconfig:` includes that it has.
    moves: dict[str, str] = {}  # noqa: RUF012  Where each tree is that has moved since it opened.

    @property
    def owner(self) -> tuple[int, int] | None:
        return (self.account[0], self.account[1]) if self.account else None

    @property
    def passed(self) -> list[list[str]]:
        """All of the user's settings that the plan has seen to."""
        return [*self.everywhere, *self.conditional]

    @property
    def id(self) -> str:
        """By which `jail diff` knows what a live jail holds back."""
        return os.path.basename(self.store)[:12]

    @property
    def is_new_stage(self) -> bool:
        """Whether it is a stage's, and no command has changed a file there yet."""
        return self.is_staged and not os.listdir(f"{os.path.dirname(self.store)}/upper")

    @property
    def is_in_place(self) -> bool:
        """Whether the directory that the jail had is still at the workspace's path."""
        return os.path.isdir(self.trees[0]) and self.birth == birth_of(self.workspace)

    def may_write(self, path: str) -> bool:
        return deepest(self.writable, path)

    def in_jail(self, path: str) -> str | None:
        """Where the jail sees a directory of the host's, by a grant."""
        top = next((p for p in (path, *ancestors(path)) if p in self.directories), "")
        return self.directories[top] + path.removeprefix(top) if self.directories.get(top) else None

    def on_host(self, written: str, start: str) -> str:
        """Where a path leads that a command wrote. A relative one begins at the host's `start`."""
        written = moved(written, self.workspace_in_jail, self.workspace)
        return os.path.normpath(os.path.join(start, written))

    def after(self, moves: dict[str, str]) -> "Setup":
        """With the host's paths as they are, now that these directories have moved."""
        now = partial(relocated, moves)
        return self._replace(
            moves=moves,
            workspace=now(self.workspace),
            trees=[*map(now, self.trees)],
            hidden=[*map(now, self.hidden)],
            held=[*map(now, self.held)],
            granted=[*map(now, self.granted)],
            writable={now(path): each for path, each in self.writable.items()},
            directories={now(path): each for path, each in self.directories.items()},
            hidden_settings={now(path): each for path, each in self.hidden_settings.items()},
            hide_patterns=[[pattern, now(start)] for pattern, start in self.hide_patterns],
        )

    def name_in_store(self, *paths: str) -> str:
        """For what jail has stored about these paths of the host's. A move does not change it."""
        back = {new: old for old, new in self.moves.items()}
        return name_for(*(relocated(back, path) for path in paths))

    def hidden_in(self, top: str) -> list[str]:
        return [path[len(top) + 1 :] for path in self.hidden if path.startswith(f"{top}/")]

    def in_store(self, path: str) -> str:
        return path.removeprefix(f"{self.store}/")

    def flag(self, name: str, is_set: bool) -> None:
        if is_set != os.path.exists(path := f"{self.store}/{name}"):
            if is_set:
                atomic.write(path, b"")
            else:
                os.unlink(path)

    def save(self) -> None:
        if load(f"{self.store}/setup.json") != self._asdict():
            save(f"{self.store}/setup.json", self._asdict())

    @classmethod
    def of(cls, store: str) -> "Setup | None":
        facts = load(f"{store}/setup.json")
        return cls(**facts)._replace(store=store) if facts else None


def relocated(moves: dict[str, str], path: str) -> str:
    old = max((old for old in moves if within(path, old)), key=len, default=None)
    return moved(path, old, moves[old]) if old else path


def birth_of(workspace: str) -> str:
    """Empty if it is gone."""
    return inodes.birth(workspace) if os.path.isdir(workspace) else ""


def name_for(*key: object) -> str:
    return sha256(ascii(key).encode()).hexdigest()[:24]


def load(path: str) -> dict[str, Any]:
    """Empty if there is no such file, or a power cut has torn it."""
    with contextlib.suppress(FileNotFoundError, ValueError), open(path, "rb") as file:
        facts: dict[str, Any] = json.load(file)
        if facts.pop("version") != VERSION:
            raise SetupError(f"{path} is not in format {VERSION}, which this release reads")
        return facts
    return {}


def save(path: str, facts: dict[str, Any]) -> None:
    atomic.write(path, json.dumps({"version": VERSION, **facts}).encode())
