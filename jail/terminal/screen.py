"""The modes that a command's output has put the terminal in, and how to leave them for a while."""

import re

from jail.terminal.sequences import REPORTING_MODES

# The private modes that a question depends on, as a fresh terminal has them: wrapping, the cursor,
# reports and how the mouse's are sent, bracketed paste, and holding back output.
_ORDINARY = {7: True, 25: True} | dict.fromkeys(
    (*REPORTING_MODES, 1006, 1015, 1016, 2004, 2026), False
)
_ALTERNATE = (47, 1047, 1049)
_SEQUENCE = re.compile(
    rb"\x1b\[(?:\?(?P<modes>[0-9;]+)(?P<switch>[hl])"
    rb"|(?P<region>[0-9;]{0,12})r|(?P<keyboard>[>=])[0-9;]{0,12}u)"
)
_CANCEL = "\x18\x1b\\"  # Ends whatever sequence the command was in the middle of.
_PLAIN_TEXT = "\x1b[0m\x0f\x1b(B"
_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"
_WHOLE_SCREEN, _CLEAR = "\x1b[r", "\x1b[H\x1b[2J"
PLAIN = _CANCEL + _PLAIN_TEXT


def _switches(modes: dict[int, bool]) -> str:
    return "".join(f"\x1b[?{mode}{'h' if on else 'l'}" for mode, on in modes.items())


class Screen:
    def __init__(self) -> None:
        self.is_alternate = False
        self.was_alternate = False
        self._modes = dict(_ORDINARY)
        self._region = ""
        self._has_key_reports = False  # The kitty keyboard protocol, under which Enter may differ.

    def follow(self, output: bytes) -> None:
        """`output` has only whole sequences."""
        for found in _SEQUENCE.finditer(output):
            if found["keyboard"]:
                self._has_key_reports = True
            elif found["region"] is not None:
                self._region = found["region"].decode()
            else:
                for mode in filter(None, found["modes"].split(b";")):
                    self._switch(int(mode), found["switch"] == b"h")

    def _switch(self, mode: int, on: bool) -> None:
        if mode in _ALTERNATE:
            self.is_alternate = on
            self.was_alternate = self.was_alternate or on
        elif mode in self._modes:
            self._modes[mode] = on

    def switch_reports(self, *, on: bool) -> str:
        """Turns off, or on again, the reports that the command has asked for."""
        return _switches({mode: on for mode in REPORTING_MODES if self._modes[mode]})

    def blank_page(self) -> str:
        """For a program that draws on the main screen, the alternate one keeps that untouched."""
        enter = _SAVE_CURSOR if self.is_alternate else "\x1b[?1049h"
        keys = "\x1b[>0u" if self._has_key_reports else ""
        return _CANCEL + enter + keys + _switches(_ORDINARY) + _WHOLE_SCREEN + _PLAIN_TEXT + _CLEAR

    def back_from_page(self) -> str:
        keys = "\x1b[<u" if self._has_key_reports else ""
        leave = _RESTORE_CURSOR if self.is_alternate else "\x1b[?1049l"
        restore = f"\x1b[{self._region}r{leave}{_switches(self._modes)}"
        return _CLEAR + keys + restore

    def back_to_ordinary(self) -> str:
        """For after a command that was ended before it could tidy up."""
        leave = "\x1b[?1049l" if self.is_alternate else ""
        changed = {mode: on for mode, on in _ORDINARY.items() if self._modes[mode] != on}
        region = _SAVE_CURSOR + _WHOLE_SCREEN + _RESTORE_CURSOR if self._region else ""
        return _CANCEL + leave + region + _switches(changed) + _PLAIN_TEXT
