"""Questions about one request or signature."""

import asyncio
from collections.abc import Callable

from jail.policy.options import Approval
from jail.threads import in_thread

_MOST_DECLINED = 32


class Confirmations:
    def __init__(self, confirm: Callable[[str], Approval] | None) -> None:
        self._confirm, self._always = confirm, set[str]()
        self._declined, self._asking = 0, asyncio.Lock()

    async def is_approved(self, question: str) -> bool:
        """One question at a time. A command that is told no cannot go on asking for ever."""
        async with self._asking:
            if question in self._always:
                return True
            if (confirm := self._confirm) is None or self._declined >= _MOST_DECLINED:
                return False
            approval = await in_thread(lambda: confirm(question))
            if approval == "always":
                self._always.add(question)
            self._declined += approval not in (True, "always")
            return approval in (True, "always")
