"""Keeping a jail's refs from leading the host's git to overwrite a hidden file."""

import contextlib
import shlex
from collections.abc import Callable, Mapping

from jail.features.git.storage import refs
from jail.features.git.storage.checkout import JAIL_SIDE, Checkout
from jail.features.git.storage.covered_commits import CoveredCommits, Tip
from jail.features.git.storage.running import GitError


class SecretGuard:
    def __init__(self, own: Checkout, host: Mapping[str, str], jail: Mapping[str, str]) -> None:
        """For one exchange of `own`'s refs, which the two sides now have as `host` and `jail`."""
        self._own, self._host, self._jail = own, host, jail
        # The main checkout carries the branches of all worktrees, and each has its hidden files.
        checkouts = own.repository.checkouts if own.is_main else [own]
        self._checkouts = [each for each in checkouts if each.hidden]

    def take_out_covers(
        self, changes: dict[str, str | None], give_up: Callable[[str, GitError], None]
    ) -> dict[str, str]:
        """Give each ref that records a hidden path a value that does not. Returns those paths."""
        left_out: dict[str, str] = {}
        values = {name: value for name, value in changes.items() if value and refs.is_object(value)}
        fetched = [values[name] for name in values if name.startswith("refs/remotes/")]
        for checkout in self._checkouts:
            if not (commits := CoveredCommits(checkout, fetched)).hidden:
                continue
            own = ("HEAD", "ORIG_HEAD") if checkout is self._own else ()
            heads = {*own, self._hosts_branch(checkout), self._jails_branch(checkout)}
            tips = {
                name: Tip(value, refs.target(self._host.get(name, "HEAD")), name in heads)
                for name, value in changes.items()
                if value and name in values and (name in own or name.startswith(refs.WORK))
            }
            for name, path in commits.find(tips).items():
                try:
                    changes[name], left_out[name] = commits.without_covers(tips[name]), path
                except GitError as error:
                    give_up(name, error)
        left_out.pop("ORIG_HEAD", None)  # It is no work, so each side quietly has its own.
        return left_out

    def objection(self, name: str, revision: str) -> str | None:
        """Why it may not move there, if a work tree's next reset would then overwrite a secret."""
        for checkout in self._checkouts:
            if name == self._hosts_branch(checkout) or (name == "HEAD" and checkout is self._own):
                for path in CoveredCommits(checkout).overwritten_by(revision):
                    return f"it has {path}, which is hidden and which you do not track"
        return None

    def switching_back(self, revision: str) -> str | None:
        """The command that takes the work tree from there to HEAD, and leaves its secrets alone."""
        with contextlib.suppress(GitError):
            tree, top = CoveredCommits(self._own).as_checked_out(revision), self._own.work_tree
            return shlex.join(["git", "-C", top or "", "read-tree", "-m", "-u", tree, "HEAD"])
        return None

    def _hosts_branch(self, checkout: Checkout) -> str:
        return refs.target(
            (self._host if checkout is self._own else checkout.host_refs).get("HEAD")
        )

    def _jails_branch(self, checkout: Checkout) -> str:
        if checkout is self._own:
            return refs.target(self._jail.get("HEAD"))
        return (checkout.git[JAIL_SIDE].attempt("symbolic-ref", "-q", "HEAD") or "").strip()
