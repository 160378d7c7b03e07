"""The answers that the user's terminal still owes to a command's queries.

A terminal answers in order, and every terminal answers three of the queries. So once the answer to
such a query has come, no answer to an earlier one is on its way.
"""

import collections
import os
import re
import time

from jail.linux.descriptors import readable, write_all
from jail.terminal import console

# The last character of the answer to each of those queries.
_ALWAYS_ANSWERED = {"\x1b[c": b"c", "\x1b[0c": b"c", "\x1b[5n": b"n", "\x1b[6n": b"R"}
_DEVICE_ATTRIBUTES = "\x1b[c"
_ANSWER = re.compile(rb"\x1b\[(?:\?[0-9;]+c|[03]n|[0-9]+;[0-9]+R)")
_UNFINISHED = re.compile(rb"\x1b(?:\[[?0-9;]{0,200})?\Z")
_MOST_OWED = 4096
_CTRL_C = b"\x03"
_TIME_TO_EXPLAIN = 2.0
# A program that only records a pty's output never answers, and nobody is there to press Ctrl-C.
TIME_FOR_A_FIRST_ANSWER = 10.0


class Answers:
    def __init__(self) -> None:
        self._owed: collections.deque[bytes] = collections.deque()
        self._seen: set[bytes] = set()
        self._may_owe_more = False  # Since the last of `_owed`, there was some other query.
        self._is_mute = False
        self._unfinished = b""

    def expect(self, query: str) -> bool:
        """Returns whether the query may be sent."""
        if self._is_mute or len(self._owed) >= _MOST_OWED:
            return False
        self._may_owe_more = query not in _ALWAYS_ANSWERED
        if not self._may_owe_more:
            self._owed.append(_ALWAYS_ANSWERED[query])
        return True

    def expect_reports(self) -> None:
        """The terminal is in a mode in which it may type at any moment."""
        self._may_owe_more = not self._is_mute

    def notice(self, typed: bytes) -> None:
        """Call with all that is read from the terminal."""
        typed = self._unfinished + typed
        unfinished = _UNFINISHED.search(typed)
        self._unfinished = unfinished[0] if unfinished else b""
        for answer in _ANSWER.findall(typed):
            if (kind := answer[-1:]) in self._owed:
                self._seen.add(kind)
                while self._owed.popleft() != kind:  # It has skipped those.
                    continue

    def collect(self, keyboard: int, screen: int) -> bytes:
        """Read up to the last answer, and no further. The terminal must be raw."""
        if self._may_owe_more:
            self._may_owe_more = False
            self._owed.append(_ALWAYS_ANSWERED[_DEVICE_ATTRIBUTES])
            write_all(screen, _DEVICE_ATTRIBUTES.encode())
        typed, began, has_explained = bytearray(), time.monotonic(), False
        while self._owed:
            waited = time.monotonic() - began
            if readable(keyboard, 0.1):
                if (byte := os.read(keyboard, 1)) in (b"", _CTRL_C):
                    self._give_up()
                    break
                typed += byte
                self.notice(byte)
            elif waited > TIME_FOR_A_FIRST_ANSWER and self._owed[-1] not in self._seen:
                self._give_up()
            elif waited > _TIME_TO_EXPLAIN and not has_explained:
                has_explained = True
                console.say("waiting for your terminal to answer the command; Ctrl-C ends the wait")
        return bytes(typed)

    def _give_up(self) -> None:
        self._is_mute = True
        self._owed.clear()
