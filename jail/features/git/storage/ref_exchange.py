"""Letting one checkout's refs cross. Where both sides moved one, the host's stays."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial

from jail.features.git.storage import head_reflog, refs, stash_exchange
from jail.features.git.storage.checkout import HOST_SIDE, JAIL_SIDE, SIDES, Checkout
from jail.features.git.storage.merging import Merge, Ways
from jail.features.git.storage.running import GitError
from jail.features.git.storage.secret_guard import SecretGuard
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
        self._guard = SecretGuard(checkout, host, jail)

    def carry_out(self, *, is_between_commands: bool) -> None:
        checkout, merge = self._checkout, self._merge
        # While a command runs, `rm -rf .git` looks at first like the deletion of branches.
        gone = sorted(name for name, value in merge.outward.items() if value is None)
        may_delete = is_between_commands or gone == checkout.past.get("gone")
        if "refs/stash" in (*merge.host, *merge.jail) or any(checkout.past.get("stashes", ())):
            stash_exchange.exchange(checkout, self._ways)
        users = head_reflog.UsersEntries(checkout.place, checkout.past.get("reflog_end"))
        from_host = dict(merge.inward)
        if outward := self._sendable(may_delete):
            self._send(outward)
        inward = {name: value for name, value in merge.inward.items() if name != "refs/stash"}
        if inward and self._ways.inward:
            failed = dict(refs.change(self._git[JAIL_SIDE], merge.jail, inward, _FROM_HOST))
            self._settle(inward, failed, merge.note_received)
        if self._ways.inward:
            # The host's reflog does not tell of a jail's change that has been undone.
            ours = (_FROM_HOST, *[refs.MOVING] * ("HEAD" in inward))
            users.bring_in(in_place_of=ours if inward and merge.inward == from_host else ())
        reflog_end = head_reflog.hosts_end(checkout.place) if outward else users.end
        is_behind = bool(users.new) and not self._ways.inward
        is_written = (outward or checkout.is_pending, inward or checkout.is_pending)
        checkout.remember(
            refs_marks=["" if is_written[side] else self._marks[side] for side in SIDES],
            refs=[merge.host_next, merge.jail_next],
            refs_waiting={
                name: [merge.host.get(name), merge.jail.get(name)] for name in self._waiting()
            },
            head=merge.inward.get("HEAD") or merge.jail.get("HEAD", ""),
            gone=gone,
            reflog_end=checkout.past["reflog_end"] if is_behind else reflog_end,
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
        left_out = self._guard.take_out_covers(changes, partial(self._leave_in_jail, changes))
        sendable: Changes = {}
        # HEAD needs its branch, and the branch that it leaves can go only once it has.
        for name in sorted(changes, key=lambda name: (changes[name] is None, name == "HEAD")):
            value = changes[name]
            if "HEAD" in sendable:
                in_use.discard(refs.target(merge.host.get("HEAD")))
            why = "the host has moved it too" if name in merge.clashes else None
            if name in elsewhere or (value is None and name in in_use):
                why = "the host has it checked out"
            if value is None and self._repository.config.is_of_a_removed_remote(name):
                why = "the removal of its remote waits for review"
            if not self._checkout.place.setup.may_write(f"{self._checkout.place.path}/{name}"):
                why = "the profile protects it"
            if name in left_out and name in merge.host:
                why = why or f"it records {left_out[name]} as the jail sees it, and that is hidden"
            if (target := refs.target(value)) and not why:
                why = self._guard.objection(name, sendable.get(target) or target)
            # A worktree's HEAD crosses later, and may have left that branch.
            is_early = name in in_use - elsewhere and name not in self._checkout.past.get(
                "gone", ()
            )
            if value is None and (is_early or not may_delete) and name.startswith("refs/"):
                self._postpone(name)
            elif why or not (name.startswith("refs/") or self._checkout.work_tree):
                sendable |= self._refuse(name, value, why, left_out.get(name))
            elif name != "HEAD" or self._may_head_follow(target):
                sendable[name] = value
                if name in left_out:
                    merge.inward[name] = value
                    self._repository.tell(
                        f"{refs.branch_name(name)} is kept without its change to {left_out[name]}, "
                        "which is hidden"
                    )
        return sendable

    def _refuse(
        self, name: str, value: str | None, why: str | None, left_out: str | None
    ) -> Changes:
        """The jail gets the host's value. Returns the ref that is to keep the jail's, if any."""
        self._merge.inward[name] = self._merge.host.get(name)
        self._checkout.withheld[name] = "undone"
        if not why or not (name.startswith("refs/") or self._checkout.work_tree):
            return {}
        if value and refs.is_object(value) and (spare := self._spare(name, value, why, left_out)):
            return spare
        if value is None and name.startswith("refs/heads/"):
            self._repository.tell(f"{refs.branch_name(name)} is not deleted, since {why}")
        elif value and name == "HEAD":
            there, back = refs.short(value), self._guard.switching_back(refs.target(value))
            self._repository.tell(
                f"HEAD does not go to {refs.branch_name(there)}, since {why}"
                + (f"; if the command has switched the files, run `{back}`" if back else "")
            )
        return {}

    def _may_head_follow(self, branch: str) -> bool:
        """Not to a new branch that has not crossed. The jail's then goes back, or waits with it."""
        main, merge = self._repository.checkouts[0], self._merge
        shared = merge.host if main is self._checkout else main.host_refs
        if branch in shared or branch not in main.withheld:
            return True
        if main.withheld[branch] == "undone":
            merge.inward["HEAD"] = merge.host.get("HEAD")
        else:
            merge.postpone("HEAD")
        return False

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

    def _leave_in_jail(self, changes: Changes, name: str, error: GitError) -> None:
        del changes[name]
        self._merge.postpone(name)
        self._merge.waiting.append(name)
        self._checkout.withheld[name] = "waiting"
        self._repository.tell(f"{name} stays in the jail: {error}")

    def _spare(self, name: str, value: str, why: str, left_out: str | None) -> Changes:
        """Keep the jail's commits under another name, unless the host's ref has them."""
        merge, spare = self._merge, refs.spare_name(name, value)
        hosts = refs.target(merge.host.get(name, "HEAD"))
        is_merged = self._git[HOST_SIDE].attempt("merge-base", "--is-ancestor", value, hosts)
        if spare is None or is_merged is not None:
            return {}
        old, new = refs.branch_name(name), refs.branch_name(spare)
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
