"""Keeping one jail's mounts as a look at its trees wants them."""

import contextlib
from collections.abc import Callable, Iterator

from jail.errors import SetupError
from jail.features.git.messages import (
    AskIfOpen,
    CommandsPaused,
    MakeMounts,
    Mount,
    MountsFailed,
    MountsMade,
    OpenOrNot,
    PauseCommands,
    ResumeCommands,
)
from jail.features.git.owner import refusals
from jail.features.git.plan.ignore_file import Ignored
from jail.features.git.plan.url_includes import UrlIncludes
from jail.features.git.storage import own_includes, settings, url_logins, vetted
from jail.features.git.storage.needed_files import REFUSALS, Needed, NeededEverywhere
from jail.features.git.storage.private import PrivateRepository
from jail.features.git.storage.setup import Setup, name_for
from jail.features.git.storage.survey import MayBeOpen
from jail.owner.launcher import Launcher
from jail.plan.plan import Plan
from jail.plan.rules import Access, moved
from jail.protocol.channel import Channel
from jail.protocol.message import Message

_PATIENCE = 60.0
_MOST_IGNORED = 1 << 16  # Characters. Each addition writes all the ignore files again.


def _is_same(old: Mount | None, new: Mount) -> bool:
    """A source outside the store is parked in its target, and so has moved along."""
    if old is None or new.kind != "write":
        return False
    return old.source == new.source or (old.source.startswith("/") and new.source.startswith("/"))


class Mounts:
    def __init__(self, plan: Plan, store: str, marker: str, launcher: Launcher) -> None:
        self._plan, self._store, self._marker, self._launcher = plan, store, marker, launcher
        self._made: dict[Mount, object] = {}
        self._ignored, self._room_to_ignore = plan.facts.get(Ignored), _MOST_IGNORED
        self._needed: dict[str, list[Needed]] | None = None
        self._includes = plan.facts[UrlIncludes].files(plan.places_of, {})
        self.has_missed = self._is_introduced = self._has_refused = False

    def login_covers(
        self, given: Setup, git_dir: str, tell: Callable[[str], None]
    ) -> Iterator[tuple[Mount, object]]:
        """A read-only name of a repository shows the host's side, and not the private one."""
        for name, rule in self._plan.places_of(git_dir).items():
            if rule.visible and rule.access != Access.WRITE:
                for path, _, copy in url_logins.covers(given, git_dir, tell):
                    yield Mount(moved(path, git_dir, name), "cover", copy), vetted.identity(path)

    def keep(self, wanted: dict[Mount, object]) -> list[Mount]:
        """Returns the new ones. After a SetupError, the jail must not run on."""
        left = {
            self._made[each]: each
            for each in self._made
            if each not in wanted and each.kind == "write"
        }
        # A mount moves with its directory, as when a new repository takes the old one's name.
        new = [
            e
            for e in wanted
            if self._made.get(e, self) != wanted[e] and not _is_same(left.get(wanted[e]), e)
        ]
        gone = [
            Mount(each.target, "unmount")
            for each in self._made
            if each not in wanted and each.source.startswith("work/")
        ]
        # Pins first, while there is little below them to copy. Then parents before what is in them.
        new.sort(key=lambda each: (each.kind != "pin", each.target.split("/")))
        in_jail = {placed: each for each in (*gone, *new) for placed in self._placed(each)}
        missed = {in_jail[each] for each in self._ask(list(in_jail))} if in_jail else set()
        self._made = {each: wanted[each] for each in wanted if each not in missed}
        self.has_missed = any(not each.is_lent for each in missed)
        return new

    def ignore(self, hidden: list[str], git_dirs: dict[str, str]) -> None:
        """Bring the ignore files up to date with newly hidden paths, and with new work trees."""
        before = self._ignored
        if before is None or (not hidden and git_dirs.items() <= before.git_dirs.items()):
            return
        added = []
        for path in filter(before.has, sorted(set(hidden).difference(before.hidden))):
            line = f"\n{path.removeprefix(self._plan.workspace)}\n"
            if len(line) <= self._room_to_ignore:
                self._room_to_ignore -= len(line)
                added.append(path)
        in_use = set(git_dirs.values())  # A worktree may have moved, or taken another's name.
        others = {top: each for top, each in before.git_dirs.items() if each not in in_use}
        now = before._replace(hidden=(*before.hidden, *added), git_dirs=others | git_dirs)
        self._ignored = now
        if now.lines() != before.lines():
            self._write(now.files(self._plan.places_of))

    def include(self, repositories: list[PrivateRepository]) -> None:
        """Bring the files that the jail's git includes up to date."""
        in_jail, before = self._plan.places_of, self._includes
        met_unseen = {each.place.path: each.config.conditions_met_unseen for each in repositories}
        now = self._plan.facts[UrlIncludes].files(in_jail, met_unseen)
        for repository in repositories:
            for config, groups in repository.included_groups.items():
                now |= own_includes.files_for(config, groups, in_jail)
        self._write({path: text for path, text in now.items() if text != before.get(path)})
        self._includes = before | now

    def refuse(self, needed: dict[str, list[Needed]]) -> None:
        """Have git stop where the jail lacks one of these, which go by git directory."""
        if needed == self._needed:
            return
        self._needed, everywhere = needed, self._plan.facts[NeededEverywhere]
        # Git cannot take one of these back for a repository whose own setting wins.
        by_file = {file: refusals.for_lacking(self._plan, everywhere[file]) for file in everywhere}
        chosen = by_file.pop(REFUSALS, [])
        files = {file: settings.text(by_file[file]) for file in by_file if by_file[file]}
        for git_dir in needed:
            if refusing := refusals.for_lacking(self._plan, needed[git_dir]):
                names = list(self._plan.places_of(git_dir))
                files[file := f"{REFUSALS}.{name_for(names)}"] = settings.text(refusing)
                chosen += settings.only_in(names, file)
        if chosen or files or self._has_refused:
            self._has_refused = True
            self._write(files | {REFUSALS: settings.text(chosen)})

    def _write(self, files: dict[str, str]) -> None:
        if files:
            self._ask([Mount(path, "text", text) for path, text in files.items()])

    @contextlib.contextmanager
    def paused(self) -> Iterator[MayBeOpen]:
        """So that no command sees half of a change of mounts."""
        if self._launcher.is_empty:
            yield lambda _: not self._launcher.is_empty
            return

        answer: Message | None = None

        def may_be_open(inodes: list[int]) -> bool:
            nonlocal answer
            if isinstance(answer, CommandsPaused | OpenOrNot):
                helper.offer(AskIfOpen(inodes))
                answer = helper.receive()[0] if helper.readable(_PATIENCE) else None
            return not isinstance(answer, OpenOrNot) or answer.may_be_open

        with self._launcher.ask_helper("git.server.GitHelper", PauseCommands()) as helper:
            answer = helper.receive()[0] if helper.readable(_PATIENCE) else None
            try:
                yield may_be_open
            finally:
                helper.offer(ResumeCommands())

    def _placed(self, mount: Mount) -> Iterator[Mount]:
        """Under each name by which the jail can write the target."""
        if mount.is_lent:
            yield mount
        elif mount.kind == "cover":
            yield mount._replace(kind="read")
        else:
            for name, rule in self._plan.places_of(mount.target).items():
                if rule.access == Access.WRITE or mount.kind == "read":
                    yield mount._replace(target=name)

    def introduce(self) -> None:
        """The fork server finishes for a killed owner, and learns of its store by this request."""
        if self._marker and not self._is_introduced and self._launcher.alive:
            self._send([]).close()

    def _send(self, mounts: list[Mount]) -> Channel:
        spec, self._is_introduced = self._plan.spec, True
        request = MakeMounts(
            self._store,
            self._marker,
            [(*each,) for each in mounts],
            spec.account,
            spec.syscalls.any_program,
        )
        return self._launcher.ask_helper("git.server.GitHelper", request)

    def _ask(self, mounts: list[Mount]) -> list[Mount]:
        """Returns those that found no target."""
        if not self._launcher.alive:
            return []
        with self._send(mounts) as helper:
            answer = helper.receive()[0] if helper.readable(_PATIENCE) else None
        if isinstance(answer, MountsMade):
            return [each for each in mounts if each.target in answer.missed]
        if not self._launcher.alive:
            return []
        reason = (
            answer.reason if isinstance(answer, MountsFailed) else "the fork server did not answer"
        )
        raise SetupError(f"cannot mount its private repositories: {reason}")
