"""Letting one checkout's index entries cross. Where both sides changed one, the host's stays."""

import os
from collections.abc import Iterator

from jail.features.git.storage import hiding, index
from jail.features.git.storage.checkout import HOST_SIDE, JAIL_SIDE, SIDES, Checkout
from jail.features.git.storage.index import Records
from jail.features.git.storage.layout import HOST
from jail.features.git.storage.merging import Merge, Ways
from jail.linux import atomic
from jail.linux.tree import Tree
from jail.plan.rules import within

Entries = dict[bytes, Records | None]


def read(checkout: Checkout, ways: Ways) -> "IndexExchange | None":
    """None if neither side has changed."""
    if checkout.work_tree is None:
        return None
    marks = checkout.marks("index", lambda _: ["index"], ways, checkout.hidden)
    return IndexExchange(checkout, ways, marks) if marks else None


class IndexExchange:
    def __init__(self, checkout: Checkout, ways: Ways, marks: list[str]) -> None:
        self._checkout, self._ways, self._marks = checkout, ways, marks
        self._repository, self._git, self._place = checkout.repository, checkout.git, checkout.place
        then = [Tree(self._place.records).read(f"index.{side}", 1 << 32) or b"" for side in SIDES]

        def listing(side: int) -> bytes:
            is_untouched = checkout.is_untouched("index", marks, ways, side)
            return then[side] if is_untouched else index.listing(self._git[side])

        self._shown_again = set(checkout.past.get("hidden", ())).difference(checkout.hidden)
        self._version = self._place.private.version("index")
        self._host, jail = listing(HOST_SIDE), listing(JAIL_SIDE) if self._version else b""
        if self._version is None:  # As after `rm .git/index`, which deletes no entry of the host's.
            then = [b"", b""]
        elif "index_marks" not in checkout.past:  # A submodule that the jail has checked out.
            then = [self._host, self._host]
        self._shared, (host_now, host_then, jail_then, jail_now) = index.differing(
            [self._host, *then, jail], {*checkout.hidden, *self._shown_again}
        )
        self._merge = Merge(host_then, host_now, jail_then, jail_now, ways)

    def carry_out(self) -> None:
        checkout, merge = self._checkout, self._merge
        if outward := dict(self._sendable()):
            self._repository.bring(index.blobs(outward.values()))
            versions = index.versions(outward.values())
            self._repository.history.note_versions(self._git[HOST_SIDE], versions)
            intended = index.only_intended(self._git[JAIL_SIDE], outward)
            index.change(self._git[HOST_SIDE], outward, self._repository.id_length, None, intended)
            index.refresh(self._git[HOST_SIDE])
            for path, records in outward.items():
                merge.note_sent(path, records)
        if self._ways.inward:
            self._receive({**merge.host, **outward})
        listings = [index.joined(self._shared, past) for past in (merge.host_next, merge.jail_next)]
        for side in SIDES:
            atomic.write(f"{self._place.records}/index.{side}", listings[side])
        is_received = self._place.private.version("index") != self._version
        is_written = (outward or checkout.is_pending, is_received or checkout.is_pending)
        checkout.remember(
            index_marks=["" if is_written[side] else self._marks[side] for side in SIDES],
            hidden=checkout.hidden if self._ways.inward else checkout.past.get("hidden", []),
            index_waiting=sorted(map(os.fsdecode, merge.waiting)),
            gitlinks=index.gitlinks(listings[HOST_SIDE] if outward else self._host),
        )

    def _is_hidden(self, path: bytes) -> bool:
        return any(within(os.fsdecode(path), hidden) for hidden in self._checkout.hidden)

    def _sendable(self) -> Iterator[tuple[bytes, Records | None]]:
        merge, is_writable = self._merge, self._place.setup.may_write(f"{self._place.path}/index")
        for path, records in merge.outward.items():
            file, old = f"{self._checkout.work_tree}/{os.fsdecode(path)}", merge.host.get(path)
            if not index.is_valid(records) or not is_writable:
                continue
            if self._is_hidden(path):
                if records and not old and not self._came_by_checkout(path, records):
                    merge.inward[path] = None
                    self._repository.tell(f"{file} is hidden, so a jail cannot make git track it")
                    continue
                new_blobs = index.blobs([records]) - index.blobs([old])
                if any(hiding.is_cover(self._git[JAIL_SIDE], blob) for blob in new_blobs):
                    merge.inward[path] = old
                    continue
                was_skipped = bool(old and old[0].startswith(index.SKIPPED))
                records = index.tagged(records, index.SKIPPED if was_skipped else index.CHECKED)
            elif records and records[0].startswith(index.SKIPPED) and HOST.stat(file):
                records = index.tagged(records, index.CHECKED)  # Or its edits would not show.
            is_new_gitlink = index.is_gitlink(records) and not index.is_gitlink(old)
            if is_new_gitlink and not self._repository.admit_gitlink(file):
                merge.postpone(path)
                merge.waiting.append(path)
                self._checkout.is_pending = True
            elif records != old:
                yield path, records

    def _came_by_checkout(self, path: bytes, records: Records) -> bool:
        name, blob = os.fsdecode(path), min(index.blobs([records]), default="")
        committed = self._git[JAIL_SIDE].attempt("rev-parse", f"HEAD:{name}")
        return self._checkout.holds(name, blob) and committed == f"{blob}\n"

    def _receive(self, host: Entries) -> None:
        """The jail gets the host's own file, with its cached times, and then its own entries."""
        merge = self._merge
        wanted = {**merge.jail, **merge.inward, **{p: merge.host.get(p) for p in merge.clashes}}
        hidden = {path: records for path, records in merge.inward.items() if self._is_hidden(path)}
        intended = index.only_intended(self._git[HOST_SIDE], hidden)
        for path in wanted:
            if path in intended:  # With the flag below, git would commit it as an empty file.
                wanted[path] = None
            elif self._is_hidden(path):
                wanted[path] = index.tagged(wanted[path], index.SKIPPED)
            elif any(within(os.fsdecode(path), each) for each in self._shown_again):
                wanted[path] = index.tagged(wanted[path], index.CHECKED)
        if all(merge.jail.get(path) == records for path, records in wanted.items()):
            return
        if self._place.host.stat("index"):
            paths = (path for path in {*wanted, *host} if wanted.get(path) != host.get(path))
            self._copy_with({path: wanted.get(path) for path in paths})
        else:  # Git takes a missing index for an empty one.
            index.change(self._git[JAIL_SIDE], wanted, self._repository.id_length)
        for path, records in wanted.items():
            if merge.jail.get(path) != records and path not in merge.waiting:
                merge.note_received(path, records)

    def _copy_with(self, own: Entries) -> None:
        host, private, git = self._place.host, self._place.private, self._git[1]
        for name in host.names(""):
            if name.startswith("sharedindex.") and not private.stat(name):
                host.copy(name, private, name)
        host.copy("index", private, "index.lock")  # That takes git's own lock.
        try:
            if private.version("index") != self._version:
                raise FileExistsError
            if own:
                index.change(git, own, self._repository.id_length, f"{git.git_dir}/index.lock")
            private.rename("index.lock", "index")
        except BaseException:
            private.remove("index.lock")
            raise
