"""Telling the process that opened something from the workers that it has forked since."""

import contextlib
import os
from contextlib import AbstractContextManager


class Opener:
    """A forked worker has copies of the descriptors but no thread, and may end nothing."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_this_process(self) -> bool:
        return self._pid == os.getpid()

    def holding(self, lock: AbstractContextManager[object]) -> AbstractContextManager[object]:
        """A forked worker does without the lock, since it may have been born with it held."""
        return lock if self.is_this_process else contextlib.nullcontext()
