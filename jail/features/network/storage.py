"""The destinations that a person allowed "always for this workspace".

Each workspace has one JSON file in STATE/grants, which no jail sees. Writers take turns and replace
it whole, so readers need no lock.
"""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jail.errors import SetupError
from jail.linux import atomic, inodes, locks
from jail.plan.plan import Plan
from jail.policy.hosts import Destination

VERSION = 2  # Version 1 lacks "downloads".


class Answer(NamedTuple):
    at: float
    downloads_only: bool = False


class Answers:
    """They belong to one directory at one path, as a project's home does."""

    def __init__(self, state_dir: str, workspace: str) -> None:
        self._workspace, self._directory = workspace, f"{state_dir}/grants"
        key = os.fsencode(f"{workspace}\0{inodes.birth(workspace)}")
        self._file = f"{self._directory}/{hashlib.sha256(key).hexdigest()}.json"

    def load(self) -> dict[Destination, Answer]:
        try:
            with open(self._file, "rb") as file:
                stored = json.load(file)
            if stored["version"] in (1, VERSION):
                return {
                    Destination.parse(spelled): Answer(float(at), key == "downloads")
                    for key in ("allowed", "downloads")[: stored["version"]]
                    for spelled, at in stored[key].items()
                }
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (ValueError, TypeError, KeyError, AttributeError):
            pass
        raise SetupError(
            f"{self._file} is damaged, or not in a format that this release reads; "
            "delete it to forget this workspace's answers"
        )

    def add(self, destination: Destination, *, downloads_only: bool = False) -> None:
        with locks.directory(self._directory):
            self._save({destination: Answer(time.time(), downloads_only)} | self.load())

    def remove(self, destinations: Iterable[Destination]) -> None:
        with locks.directory(self._directory):
            gone = set(destinations)
            self._save({each: at for each, at in self.load().items() if each not in gone})

    def _save(self, answers: dict[Destination, Answer]) -> None:
        stored = {
            "version": VERSION,
            "workspace": self._workspace,
            "allowed": {
                str(to): each.at for to, each in answers.items() if not each.downloads_only
            },
            "downloads": {str(to): each.at for to, each in answers.items() if each.downloads_only},
        }
        atomic.write(self._file, json.dumps(stored).encode(), durable=True)


def orphaned(state_dir: str) -> Iterator[tuple[str, str]]:
    """Each file of answers whose workspace is gone or was replaced, with that workspace."""
    directory = f"{state_dir}/grants"
    for name in os.listdir(directory) if os.path.isdir(directory) else ():
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            with open(path := f"{directory}/{name}", "rb") as file:
                workspace = json.load(file)["workspace"]
            try:
                is_current = Answers(state_dir, workspace)._file == path
            except (FileNotFoundError, NotADirectoryError):
                is_current = False
            if not is_current:
                yield path, workspace


def are_kept(plan: Plan) -> bool:
    """A profile that would not ask takes no answers, and nor does a workspace that won't last."""
    return plan.profile.ask and plan.profile.workspace_mode != "scratch"


def in_force(plan: Plan) -> dict[Destination, Answer]:
    return Answers(plan.host.state_dir, plan.workspace).load() if are_kept(plan) else {}
