"""Alerts that come while a full-screen program runs, which would draw over them at once."""

import threading
import time
from collections.abc import Callable

from jail.terminal import console, keyboard

_MOST = 20
_SETTLED = 1.0  # A program that leaves the screen for less than this is not done with it.


class HeldAlerts:
    def __init__(self, is_full_screen: Callable[[], bool]) -> None:
        self._is_full_screen = is_full_screen
        self._lock = threading.Lock()
        self._all: dict[str, None] = {}
        self._waiting: list[str] = []
        self._has_more = self._has_held = self._is_closed = False

    def hold(self, alert: str) -> bool:
        """Note an alert for the summary. Returns False if the caller should show it now."""
        with self._lock:
            is_new = alert not in self._all
            if is_new and len(self._all) < _MOST:
                self._all[alert] = None
            elif is_new:
                self._has_more = True
            if self._is_closed or not self._is_full_screen():
                return False
            self._has_held = True
            if alert in self._all and alert not in self._waiting:
                self._waiting.append(alert)
                if len(self._waiting) == 1:
                    threading.Thread(target=self._show_when_free, daemon=True).start()
            return True

    def _show_when_free(self) -> None:
        """The command may be a shell, which goes on long after the full-screen program."""
        free_since = time.monotonic()
        while not self._is_closed and time.monotonic() < free_since + _SETTLED:
            time.sleep(0.1)
            if self._is_full_screen():
                free_since = time.monotonic()
        with keyboard.SCREEN, self._lock:
            if not self._is_closed:
                for alert in self._waiting:
                    console.say(alert)
                self._waiting.clear()

    def close(self, *, may_be_erased: bool) -> list[str]:
        """The summary's lines. There are none if each alert was shown, and is still there."""
        with self._lock:
            self._is_closed = True
            if not self._all or not (self._has_held or may_be_erased):
                return []
            more = ["and more; see `jail audit show --risk high`"] if self._has_more else []
            return ["while the command had the screen:", *self._all, *more]
