"""What a person allows in one jail, and the record of what it has refused."""

import collections
import itertools
import time
from collections.abc import Callable

from jail.errors import SetupError
from jail.features.audit.storage import alerts
from jail.features.network import storage as answers
from jail.features.network.storage import Answer, Answers
from jail.owner.part import Finished, Opening
from jail.policy.hosts import Destination
from jail.policy.options import Approval
from jail.result import Denial
from jail.text import printable

_SAME_LOOKUP = 0.1  # Seconds.


class Decisions:
    def __init__(self, opening: Opening) -> None:
        plan, self._hooks = opening.plan, opening.asked.hooks
        self._log, self._count = opening.log, itertools.count(1)
        self._refusals: collections.deque[tuple[int, Denial]] = collections.deque(maxlen=1000)
        self._problems: dict[str, int] = {}  # Each of the few, and when it was last met.
        self._say = self._hooks.say or alerts.to_logger
        self.can_ask = plan.profile.ask and self._hooks.ask is not None
        # A named jail's person comes later, with a client. `jail learn` wants to see every port.
        self.may_be_answered = self.can_ask and bool(self._hooks.name or self._hooks.has_person())
        self.is_learning = plan.profile.ask and self._hooks.observations is not None
        self.may_allow_any = self.may_be_answered or self.is_learning
        self._last_lookup = "", 0.0
        self.can_read_tls = False  # Which "downloads only" needs.
        self.on_connection: Callable[[Destination], None] = lambda _: None
        self._answers = None
        hooks = self._hooks
        if answers.are_kept(plan) and hooks.takes_stored_answers and not hooks.verifying:
            self._answers = Answers(plan.host.state_dir, plan.workspace)
        # A file that cannot be read stops the launch, and says why.
        self.stored_at_launch = self._answers.load() if self._answers else {}

    def ask(self, host: str, port: int) -> Approval:
        """Returns True, False or "downloads"."""
        assert self._hooks.ask is not None
        approval, destination = self._hooks.ask(host, port), Destination(host, port)
        downloads_only = approval in ("downloads", "always downloads")
        try:
            if self._answers and approval in ("always", "always downloads"):
                self._answers.add(destination, downloads_only=downloads_only)
        except (OSError, SetupError) as error:
            self._say(f"{destination} is allowed in this jail, but that was not stored: {error}")
        if downloads_only:
            return "downloads" if self.can_read_tls else False
        return approval is True or approval == "always"

    def confirm(self, question: str) -> Approval:
        """A callback that fails has said no."""
        try:
            approval = self._hooks.confirm is not None and self._hooks.confirm(question)
        except BaseException as error:  # SystemExit would end the loop.
            import logging  # It is slow to load.

            failure = printable(repr(error))
            logging.getLogger("jail").warning("jail: the confirm callback failed: %s", failure)
            return False
        return approval if approval == "always" else approval is True

    def _stored(self) -> dict[Destination, Answer]:
        """Read each time, so that an answer given in one jail serves those that are open too."""
        try:
            return self._answers.load() if self._answers else {}
        except (OSError, SetupError) as error:
            self._say(f"the stored answers were not used: {error}")
            return {}

    def remembered(self, destination: Destination) -> Approval:
        answer = self._stored().get(destination)
        if answer and answer.downloads_only:
            return "downloads" if self.can_read_tls else False
        return answer is not None

    def may_allow(self, name: str) -> bool:
        is_asked = self.is_learning or (self.can_ask and self._hooks.has_person())
        return is_asked or any(each.host == name for each in self._stored())

    def refuse(self, denial: Denial) -> None:
        self._refusals.append((next(self._count), denial))
        self._log.refused(denial)

    def refuse_lookup(self, denial: Denial) -> None:
        """A client asks for both kinds of address at once, and one record is enough."""
        name, at = self._last_lookup
        if name == denial.target and time.monotonic() < at + _SAME_LOOKUP:
            self._refusals.append((next(self._count), denial))
        else:
            self.refuse(denial)
            self._last_lookup = denial.target, time.monotonic()

    def record(self, action: str, destination: Destination | str, detail: str) -> None:
        """Raises if it cannot be written, and then the connection is not made."""
        if action == "request":
            self._log.write(action, "low", "sent", f"{destination} {detail}")
        else:
            self._log.write(action, "medium", detail, str(destination))
        if action == "network" and isinstance(destination, Destination):
            self.on_connection(destination)

    def note(self, problem: str) -> None:
        """A likely cause for the commands that are running, should they fail."""
        self._problems[problem] = next(self._count)

    def mark(self) -> int:
        return next(self._count)

    def review(self, finished: Finished, mark: int) -> None:
        refused = (denial for at, denial in self._refusals.copy() if at > mark)
        finished.refused += dict.fromkeys(refused)
        if finished.ending.exit_code != 0:
            finished.warnings += (text for text, at in self._problems.copy().items() if at > mark)
