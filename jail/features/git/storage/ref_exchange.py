"""Letting one checkout's refs and stashes cross. Where both sides moved one, the host's stays."""

import contextlib
import os
from collections.abc import Callable, Iterator

from jail.features.git.storage import refs
from jail.features.git.storage.checkout import HOST_SIDE, JAIL_SIDE, SIDES, Checkout
from jail.features.git.storage.covered_commits import CoveredCommits
from jail.features.git.storage.merging import Merge, Ways
from jail.features.git.storage.running import GitError
from jail.linux.tree import Tree

Changes = dict[str, str | None]
_FROM_JAIL, _FROM_HOST = "jail: made in a jail", "jail: made on the host"


def read(checkout: Checkout, ways: Ways) -> "RefExchange | None":
    """None if neither side has changed."""

    def files(side: Tree) -> Iterator[str]:
        yield from (*refs.SPECIAL, "packed-refs", "reftable", "logs/refs/stash")
        checkout.directories += (side.top, f"{side.top}/reftable", f"{side.top}/logs/refs")
        pending = ["refs"]
        for directory in pending:
            yield directory
            checkout.directories.append(f"{side.top}/{directory}")
            with contextlib.suppress(OSError), os.scandir(f"{side.top}/{directory}") as entries:
                below = (entry for entry in entries if entry.is_dir(follow_symlinks=False))
                pending += (f"{directory}/{entry.name}" for entry in below)

    marks = checkout.marks("refs", files, ways)
    return RefExchange(checkout, ways, marks) if marks else None


def _may_be_checked_out(name: str) -> bool:
    return name in ("HEAD", "ORIG_HEAD") or name.startswith(refs.WORK)


class RefExchange:
    def __init__(self, checkout: Checkout, ways: Ways, marks: list[str]) -> None:
        self._checkout, self._ways, self._marks = checkout, ways, marks
        self._repository, self._git = checkout.repository, checkout.git
        then = checkout.past.get("refs", [{}, {}])
        host, jail = (
            then[side]
            if checkout.is_untouched("refs", marks, ways, side)
            else refs.read(self._git[side], shared=checkout.is_main)
            for side in SIDES
        )
        self._merge: Merge[str, str] = Merge(then[HOST_SIDE], host, then[JAIL_SIDE], jail, ways)

    def carry_out(self, *, is_between_commands: bool) -> None:
        checkout, merge = self._checkout, self._merge
        # While a command runs, `rm -rf .git` looks at first like the deletion of branches.
        gone = sorted(name for name, value in merge.outward.items() if value is None)
        may_delete = is_between_commands or gone == checkout.past.get("gone")
        if "refs/stash" in (*merge.host, *merge.jail) or any(checkout.past.get("stashes", ())):
            self._exchange_stashes()
        if outward := self._sendable(may_delete):
            self._send(outward)
        inward = {name: value for name, value in merge.inward.items() if name != "refs/stash"}
        if inward and self._ways.inward:
            failed = dict(refs.change(self._git[JAIL_SIDE], merge.jail, inward, _FROM_HOST))
            self._settle(inward, failed, merge.note_received)
        is_written = (outward or checkout.is_pending, inward or checkout.is_pending)
        checkout.remember(
            refs_marks=["" if is_written[side] else self._marks[side] for side in SIDES],
            refs=[merge.host_next, merge.jail_next],
            refs_waiting={
                name: [merge.host.get(name), merge.jail.get(name)] for name in self._waiting()
            },
            head=merge.inward.get("HEAD") or merge.jail.get("HEAD", ""),
            gone=gone,
        )

    def _waiting(self) -> Iterator[str]:
        """A stage's changes, and in any jail the refs of a kind that does not cross."""
        merge = self._merge
        for name, value in merge.jail.items():
            is_own = value != merge.host.get(name) and name not in merge.inward
            if (
                is_own
                and name != "refs/stash"
                and not refs.may_cross(name, None if "/" in name else value)
            ):
                yield name
        for name in merge.waiting:
            if name == "HEAD" or (name.startswith("refs/") and name != "refs/stash"):
                yield name

    def _settle(
        self, changes: Changes, failed: dict[str, GitError], note: Callable[[str, str | None], None]
    ) -> None:
        for name, value in changes.items():
            if name in failed:
                self._postpone(name)
                if "but expected" not in str(failed[name]):  # Overtaken, which the next look sees.
                    self._repository.tell(f"{name} has not crossed yet: {failed[name]}")
            else:
                note(name, value)

    def _postpone(self, name: str) -> None:
        self._merge.postpone(name)
        self._merge.waiting += [name] * (name not in self._merge.inward)
        self._checkout.is_pending = True

    def _sendable(self, may_delete: bool) -> Changes:
        """What the host is to get. Where its own value stays, the jail is to get that."""
        merge = self._merge
        changed = {name: merge.jail.get(name) for name in (*merge.outward, *merge.clashes)}
        changes = {name: value for name, value in changed.items() if refs.may_cross(name, value)}
        if not changes:
            return {}
        self._drop_incomplete(changes)
        in_use, elsewhere = self._repository.branches_in_use()
        if "HEAD" in merge.outward:
            in_use.discard(merge.host.get("HEAD", "").removeprefix("ref: "))
        sendable: Changes = {}
        covered = self._covered(changes)
        endangering = dict(self._endangering(changes))
        for name, value in changes.items():
            is_own = name.startswith("refs/") or self._checkout.work_tree is not None
            why = "the host has moved it too" if name in merge.clashes else None
            if name in elsewhere or (value is None and name in in_use):
                why = "the host has it checked out"
            if not self._checkout.place.setup.may_write(f"{self._checkout.place.path}/{name}"):
                why = "the profile protects it"
            if name in covered and not why:
                why = f"it records {covered[name][0]} as the jail sees it, and that is hidden"
            if name in endangering and not why:
                why = f"it has {endangering[name]}, which is hidden and which you do not track"
            # A worktree's HEAD crosses later, and may have left that branch.
            is_early = name in in_use - elsewhere and name not in self._checkout.past.get(
                "gone", ()
            )
            if value is None and (is_early or not may_delete) and name.startswith("refs/"):
                self._postpone(name)
            elif is_own and not why:
                sendable[name] = value
            else:
                merge.inward[name] = merge.host.get(name)
                self._checkout.withheld[name] = "undone"
                if is_own and why and value and refs.is_object(value):
                    left_out, kept = covered.get(name, (None, value))
                    sendable |= self._spare(name, kept, why, left_out)
                elif why and value is None and name.startswith("refs/heads/"):
                    branch = name.removeprefix("refs/heads/")
                    self._repository.tell(f"{branch} is not deleted, since {why}")
        self._keep_head_on_a_commit(sendable)
        return sendable

    def _keep_head_on_a_commit(self, sendable: Changes) -> None:
        """HEAD does not follow the jail's to a new branch that the host has not got."""
        main, merge = self._repository.checkouts[0], self._merge
        branch = (sendable.get("HEAD") or "").removeprefix("ref: ")
        shared = merge.host if main is self._checkout else main.host_refs
        if branch in main.withheld and branch not in shared:
            del sendable["HEAD"]
            if main.withheld[branch] == "undone":
                merge.inward["HEAD"] = merge.host.get("HEAD")
            else:
                merge.postpone("HEAD")

    def _drop_incomplete(self, changes: Changes) -> None:
        tips = {name: value for name, value in changes.items() if value and refs.is_object(value)}
        try:
            self._repository.bring(tips.values())
        except GitError:
            for name, value in tips.items():
                try:
                    self._repository.bring([value])
                except GitError as error:
                    self._leave_in_jail(changes, name, error)

    @property
    def _checkouts(self) -> list[Checkout]:
        """Those whose hidden files count. The main one carries the branches of all worktrees."""
        return self._repository.checkouts if self._checkout.is_main else [self._checkout]

    def _covered(self, changes: Changes) -> dict[str, tuple[str, str]]:
        """For each ref that records a hidden path: that path, and a value that does not."""
        own, covered = self._checkout, dict[str, tuple[str, str]]()
        for checkout in self._checkouts:
            tips = changes | {name: covered[name][1] for name in covered if name in changes}
            if checkout is not own:
                tips.pop("HEAD", None)
            commits = CoveredCommits(checkout, self._merge.host, tips)
            for name, path in commits.find(filter(_may_be_checked_out, tips)).items():
                try:
                    covered[name] = path, commits.without_covers(name)
                except GitError as error:
                    self._leave_in_jail(changes, name, error)
        return covered

    def _leave_in_jail(self, changes: Changes, name: str, error: GitError) -> None:
        del changes[name]
        self._merge.postpone(name)
        self._merge.waiting.append(name)
        self._checkout.withheld[name] = "waiting"
        self._repository.tell(f"{name} stays in the jail: {error}")

    def _endangering(self, changes: Changes) -> Iterator[tuple[str, str]]:
        """Each ref that would put a work tree on a commit that has its secret, and that file."""
        for checkout in self._checkouts:
            is_own = checkout is self._checkout
            heads = {**self._merge.host, **changes} if is_own else checkout.host_refs
            head = (heads.get("HEAD") or "").removeprefix("ref: ")
            moving = {head, "HEAD" if is_own else head}.intersection(changes)
            tip = changes.get(head, head) if moving else None
            if tip and (path := CoveredCommits(checkout, {}, {}).overwritten_by(tip)):
                yield from ((name, path) for name in moving)

    def _spare(self, name: str, value: str, why: str, left_out: str | None) -> Changes:
        """Keep the jail's commits under another name, unless the host's ref has them."""
        merge, spare = self._merge, refs.spare_name(name, value)
        hosts = merge.host.get(name, "HEAD").removeprefix("ref: ")
        is_merged = self._git[HOST_SIDE].attempt("merge-base", "--is-ancestor", value, hosts)
        if spare is None or is_merged is not None:
            return {}
        old, new = (each.removeprefix("refs/heads/") for each in (name, spare))
        self._repository.tell(
            f"{old} stays as the host has it, since {why}; the jail's is kept as {new}"
            + (f", without its change to {left_out}" if left_out else "")
        )
        merge.inward[spare] = value
        return {} if spare in merge.host else {spare: value}

    def _send(self, changes: Changes) -> None:
        host, before = self._git[HOST_SIDE], self._merge.host
        deleted = {
            name: before[name]
            for name, value in changes.items()
            if value is None and name.startswith(refs.WORK) and refs.is_object(before[name])
        }
        if deleted:
            refs.keep_deleted(host, deleted)
        failed = dict(refs.change(host, before, changes, _FROM_JAIL))
        self._settle(changes, failed, self._merge.note_sent)

    def _exchange_stashes(self) -> None:
        then, (host, jail) = self._checkout.past.get("stashes", [{}, {}]), self._git
        now = refs.read_stashes(host), refs.read_stashes(jail)
        merge = Merge(then[HOST_SIDE], now[HOST_SIDE], then[JAIL_SIDE], now[JAIL_SIDE], self._ways)
        self._repository.bring(commit for commit in merge.outward if merge.outward[commit])
        self._uncover_stashes(merge)
        if dropped := {f"stash/{c}": c for c, message in merge.outward.items() if message is None}:
            refs.keep_deleted(host, dropped)
        for git, changes, note in (
            (host, merge.outward, merge.note_sent),
            (jail, merge.inward, merge.note_received),
        ):
            refs.change_stashes(git, changes)
            for commit, message in changes.items():
                note(commit, message)
        waiting = {commit: merge.jail.get(commit) for commit in merge.waiting}
        self._checkout.remember(stashes=[merge.host_next, merge.jail_next], stashes_waiting=waiting)

    def _uncover_stashes(self, merge: Merge[str, str]) -> None:
        """Both sides get a new stash without its covers, which a `pop` would put on the secrets."""
        new = {commit: commit for commit in merge.jail if merge.outward.get(commit)}
        for checkout in self._checkouts if new else ():
            commits = CoveredCommits(checkout, {}, new)
            for stash, path in commits.find(new).items():
                new[stash] = commits.without_covers(stash)
                self._repository.tell(f"{path} is hidden, so the jail's stash is kept without it")
        if any(stash != kept for stash, kept in new.items()):
            kept = {new[stash]: merge.outward.pop(stash) for stash in new}
            merge.outward |= kept
            if self._ways.inward:  # In their order, so that `stash@{0}` stays the same.
                refs.change_stashes(self._git[JAIL_SIDE], dict.fromkeys(new))
                merge.inward |= kept | dict.fromkeys(new.keys() - kept.keys())
