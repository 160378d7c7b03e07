"""Letting a repository's stashes cross."""

from jail.features.git.storage import refs
from jail.features.git.storage.checkout import HOST_SIDE, JAIL_SIDE, Checkout
from jail.features.git.storage.covered_commits import CoveredCommits, Tip
from jail.features.git.storage.merging import Merge, Ways


def exchange(checkout: Checkout, ways: Ways) -> None:
    """The host gets a twin of a stash with a cover. The jail keeps its own, which may be in use."""
    then, (host, jail) = checkout.past.get("stashes", [{}, {}]), checkout.git
    hosts, jails = refs.read_stashes(host), refs.read_stashes(jail)
    twins = {own: twin for own, twin in checkout.past.get("twins", {}).items() if own in jails}
    if ways.outward:
        known = {*hosts, *then[JAIL_SIDE]}
        new = [own for own in jails if twins.get(own, own) not in known]
        checkout.repository.bring(new)
        twins |= {own: twin for own in new if (twin := _without_covers(checkout, own)) != own}
    as_on_host = {twins.get(own, own): message for own, message in jails.items()}
    merge = Merge(then[HOST_SIDE], hosts, then[JAIL_SIDE], as_on_host, ways)
    if dropped := {f"stash/{c}": c for c, message in merge.outward.items() if message is None}:
        refs.keep_deleted(host, dropped)
    refs.change_stashes(host, merge.outward)
    for commit, message in merge.outward.items():
        merge.note_sent(commit, message)
    originals = {twin: own for own, twin in twins.items()}
    refs.change_stashes(jail, {originals.get(c, c): each for c, each in merge.inward.items()})
    for commit, message in merge.inward.items():
        merge.note_received(commit, message)
    checkout.remember(
        stashes=[merge.host_next, merge.jail_next],
        stashes_waiting={commit: merge.jail.get(commit) for commit in merge.waiting},
        twins=twins,
    )


def _without_covers(main: Checkout, stash: str) -> str:
    """A `pop` applies what differs from its first parent, in whichever worktree."""
    checkouts = [each for each in main.repository.checkouts if each.hidden]
    if not checkouts:
        return stash
    base = main.git[HOST_SIDE].attempt("rev-parse", "-q", "--verify", f"{stash}^") or ""
    for checkout in checkouts:
        commits, tip = CoveredCommits(checkout, base.split()), Tip(stash, is_checked_out=True)
        for path in commits.find({stash: tip}).values():
            stash = commits.without_covers(tip)
            main.repository.tell(f"{path} is hidden, so you get the jail's stash without it")
    return stash
