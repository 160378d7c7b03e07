"""Which stored layers an imported image consists of.

A stored layer is what a source's layer changes in the layers beneath it. So its id is a digest of
those, of the source's layer, and of the subordinate ids with which it was unpacked.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

from jail.features.images.storage import store

MOST_APART = 40  # The source's further layers become one, which leaves room for snapshots.


class Link(NamedTuple):
    path: str  # Where the store has it, or will.
    numbers: range  # Of the source's layers that make it, from 0.


def links(
    state_dir: str,
    diff_ids: Sequence[str],
    ids: tuple[int, int, int] | None,
    base: Sequence[str] = (),
    first: int = 0,
) -> list[Link]:
    """The lowest first. They lie on the stored layers `base`, in place of the source's `first`."""
    starts = list(range(first, len(diff_ids)))[: max(MOST_APART - len(base), 1)]
    if not (starts or base):
        starts = [first]  # An image without layers gets an empty one.
    beneath, found = list(map(store.layer_id, base)), []
    for start, end in zip(starts, [*starts[1:], len(diff_ids)], strict=False):
        facts = [store.VERSION, ids, beneath, diff_ids[start:end]]
        beneath = [hashlib.sha256(json.dumps(facts).encode()).hexdigest()]
        found.append(Link(store.layer_path(state_dir, beneath[0]), range(start, end)))
    return found
