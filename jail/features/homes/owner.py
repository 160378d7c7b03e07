"""The lasting home of an open jail."""

import contextlib
import fcntl
import os
from typing import Any

from jail.errors import JailError, ProfileError, SetupError
from jail.features.homes.plan import Worktree
from jail.features.homes.storage import store
from jail.features.homes.storage.entries import Entries, MountPoint
from jail.linux import inodes, locks
from jail.owner.part import Opening, Part
from jail.plan import untrusted
from jail.plan.plan import Plan
from jail.plan.rules import ancestors, within
from jail.plan.system import HOME
from jail.protocol.spec import StepKind, Supplied, made_in_home


def name_of(plan: Plan) -> str:
    """Not part of the plan, which is kept while a workspace is replaced by one that looks alike."""
    if plan.profile.home != "project":
        return plan.profile.home
    uid = plan.spec.account[0] if plan.spec.account else None
    other_uid, profile = None if uid == os.getuid() else uid, plan.profile.identity
    state_dir, project = plan.host.resolve(plan.host.state_dir).path, _project(plan)
    for directory in dict.fromkeys([plan.workspace, project]):  # A worktree keeps one that it has.
        if name := store.find(state_dir, directory, other_uid, profile):
            return name
    return store.project_name(project, other_uid, profile)


def _project(plan: Plan) -> str:
    worktree = plan.facts.get(Worktree)
    return worktree.project(plan.workspace) if worktree else plan.workspace


class OpenHome(Part):
    """It keeps the home from being removed until `close`."""

    def __init__(self, opening: Opening) -> None:
        self._plan = plan = opening.plan
        self._is_throwaway, self._warn = opening.asked.hooks.verifying, opening.warn
        self._state_dir = plan.host.resolve(plan.host.state_dir).path
        self._owner = plan.spec.account[:2] if plan.spec.account else None
        self._uid = self._owner[0] if self._owner else os.getuid()
        self._is_project = plan.profile.home == "project" and not self._is_throwaway
        with locks.directory(store.directory(self._state_dir)):
            name = f"verify-{opening.jail_id}" if self._is_throwaway else name_of(plan)
            self.stored = store.Stored(self._state_dir, name)
            self.entries = Entries(self.stored.files, self._owner)
            untrusted.add([store.directory(self._state_dir)])
            facts = self.stored.facts() or self._create()
            if self._is_project and "profile" not in facts:
                self.stored.save(facts := facts | {"profile": plan.profile.identity})
            self._furnish(facts)
            self._lock = locks.Lock(self.stored.directory).wait(fcntl.LOCK_SH)
        self.stored.touch()

    def supply(self, supplied: Supplied) -> Supplied:
        return supplied._replace(home_directory=self.stored.files)

    def _create(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"uid": self._uid, "workspace": None, "made": []}
        if self._is_project:
            project = _project(self._plan)
            facts |= {"workspace": project, "birth": inodes.birth(project)}
            facts |= {"profile": self._plan.profile.identity}
            self._mention_predecessor(facts)
        os.makedirs(self.stored.files, 0o700, exist_ok=True)
        os.chmod(self.stored.directory, 0o711)  # For --user. The directories above keep others out.
        if self._owner:
            os.chown(self.stored.files, *self._owner)
        self.stored.save(facts)
        return facts

    def _mention_predecessor(self, facts: dict[str, Any]) -> None:
        """Otherwise logins and history would seem to have vanished."""
        related = []
        for name in store.names(self._state_dir):
            with contextlib.suppress(SetupError):
                other = (home := store.Stored(self._state_dir, name)).facts() or {}
                is_related = any(other.get(key) == facts[key] for key in ("workspace", "birth"))
                is_for_us = other.get("profile") in (None, facts["profile"])
                if is_related and is_for_us and other["uid"] == facts["uid"]:
                    related.append((home.last_used(), name, other["workspace"]))
        if related:
            _, name, path = max(related)
            if path == facts["workspace"]:
                change = "is not the directory that was at this path before"
            else:
                change = f"has moved here from {path}"
            self._warn(
                f"the workspace {change}, so it gets a new home; for the old one, use --home {name}"
            )

    def _furnish(self, facts: dict[str, Any]) -> None:
        """Put this plan's links and mount points in place of an earlier plan's."""
        if facts["uid"] != self._uid:
            raise ProfileError(
                f"the home {self.stored.name} belongs to uid {facts['uid']}, and this jail runs as "
                f"uid {self._uid}; use the same --user as before, or another --home"
            )
        os.chmod(self.stored.files, 0o700)
        steps = self._plan.spec.steps
        wanted = [
            MountPoint(step.target.removeprefix(f"{HOME}/"), step.kind.value, step.source)
            for step in (steps[number] for number in made_in_home(steps))
        ]
        earlier = {MountPoint(*each) for each in facts["made"]}
        entries, is_shared = self.entries, self.stored.is_in_use()
        if not is_shared:
            entries.remove_unchanged(list(earlier.difference(wanted)))
        made = earlier.union(wanted) if is_shared else set(wanted)
        if made != earlier:
            self.stored.save(facts | {"made": sorted(made)})
        blocked: set[str] = set()
        for entry in wanted:
            if not blocked.isdisjoint(ancestors(entry.path)) or entries.make(entry):
                continue
            if is_shared:
                self._leave_in_the_way(entry)
                blocked.add(entry.path)
            else:
                aside = entries.set_aside(entry.path)
                entries.make(entry)
                self._warn(f"{self._in_the_way(entry)}, so it is now ~/{aside}")

    def _in_the_way(self, entry: MountPoint) -> str:
        what = f"link to {entry.text}" if entry.kind == StepKind.LINK else "path to a grant"
        return (
            f"what another jail left at ~/{entry.path} in the home {self.stored.name} "
            f"stands in the place of jail's {what}"
        )

    def _leave_in_the_way(self, entry: MountPoint) -> None:
        """A running jail may be using it. A link can be done without, but a mount cannot."""
        advice = "jail moves it aside once no other jail has that home"
        below = (s for s in self._plan.spec.steps if within(s.target, f"{HOME}/{entry.path}"))
        if any(step.kind not in (StepKind.DIRECTORY, StepKind.LINK) for step in below):
            raise SetupError(f"{self._in_the_way(entry)}; {advice}")
        self._warn(f"{self._in_the_way(entry)}; {advice}")

    def close(self) -> None:
        self.stored.touch()
        self._lock.release()
        if self._is_throwaway:
            with contextlib.suppress(JailError, OSError):
                store.remove(self._state_dir, self.stored.name)
