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

from jail.errors import SetupError
from jail.linux import atomic, inodes, locks
from jail.plan.plan import Plan
from jail.policy.hosts import Destination

VERSION = 1


class Answers:
    """They belong to one directory at one path, as a project's home does."""

    def __init__(self, state_dir: str, workspace: str) -> None:
        self._workspace, self._directory = workspace, f"{state_dir}/grants"
        key = os.fsencode(f"{workspace}\0{inodes.birth(workspace)}")
        self._file = f"{self._directory}/{hashlib.sha256(key).hexdigest()}.json"

    def load(self) -> dict[Destination, float]:
        """Each destination, with the time of the answer."""
        try:
            with open(self._file, "rb") as file:
                stored = json.load(file)
            if stored["version"] == VERSION:
                return {Destination.parse(d): float(at) for d, at in stored["allowed"].items()}
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (ValueError, TypeError, KeyError, AttributeError):
            pass
        raise SetupError(
            f"{self._file} is damaged, or not in format {VERSION}, which this release reads; "
            "delete it to forget this workspace's answers"
        )

    def add(self, destination: Destination) -> None:
        with locks.directory(self._directory):
            self._save({destination: time.time()} | self.load())

    def remove(self, destinations: Iterable[Destination]) -> None:
        with locks.directory(self._directory):
            gone = set(destinations)
            self._save({each: at for each, at in self.load().items() if each not in gone})

    def _save(self, allowed: dict[Destination, float]) -> None:
        spelled = {str(destination): at for destination, at in allowed.items()}
        stored = {"version": VERSION, "workspace": self._workspace, "allowed": spelled}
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


def in_force(plan: Plan) -> list[Destination]:
    if not are_kept(plan):
        return []
    return sorted(Answers(plan.host.state_dir, plan.workspace).load())
