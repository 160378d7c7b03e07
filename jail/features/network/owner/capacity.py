"""How many connections may be open: in one jail, and in all of a process's jails together.

Only the event loop's thread changes the counts.
"""

import resource

from jail.reasons import Reason
from jail.result import Denial

# A connection has two sockets, and a third descriptor during a lookup or a change of route.
_DESCRIPTORS_EACH = 3
_FEW = 4  # A jail with fewer connections than this may use the reserve.
_open_in_all_jails = 0


def descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def out_of_descriptors(rule: str) -> Denial:
    hint = "open fewer at once, or raise the caller's `ulimit -n` (LimitNOFILE= in a unit)"
    return Denial(
        "limit", "connections", f"{rule}, so further connections wait", hint, Reason.LIMIT
    )


class Capacity:
    """One jail's connections. All jails together get half of the process's descriptors.

    A quarter of that is a reserve, so that busy jails cannot shut the quiet ones out.
    """

    def __init__(self, most: int) -> None:
        self._most, self._open = most, 0

    def cap_reached(self) -> Denial | None:
        if self._open >= self._most:
            rule = f"a jail may have {self._most} open, so further connections wait"
            hint = "open fewer at once, or use several jails"
            return Denial("limit", "connections", rule, hint, Reason.LIMIT)
        limit = descriptor_limit()
        shared = limit // 2 // _DESCRIPTORS_EACH
        if self._open >= _FEW:
            shared -= shared // 4
        if _open_in_all_jails >= shared:
            return out_of_descriptors(
                f"the caller's jails have used their share of its {limit} descriptors"
            )
        return None

    def opened(self) -> None:
        global _open_in_all_jails
        self._open += 1
        _open_in_all_jails += 1

    def closed(self) -> None:
        global _open_in_all_jails
        self._open -= 1
        _open_in_all_jails -= 1
