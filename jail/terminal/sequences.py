"""Which of a command's control sequences reach the user's terminal. Any other is left out.

The names are those of xterm's "Control Sequences". No sequence here makes a terminal read a file or
the clipboard, or answer with text that the command has chosen.
"""

import codecs
import enum
import re
from collections.abc import Callable

LONGEST = 1 << 20  # In characters. Only pictures and texts for the clipboard come near it.


class Kind(enum.Enum):
    UNKNOWN = enum.auto()
    DISPLAY = enum.auto()
    CLIPBOARD = enum.auto()  # It sets the clipboard.
    QUERY = enum.auto()  # The terminal may type something in answer, now or later.


# Modes in which a terminal types reports: of the mouse, the focus, its colours and its size.
REPORTING_MODES = (9, 1000, 1002, 1003, 1004, 2031, 2048)
_OTHER_MODES = (
    *(1, 66, 1034, 1036, 2004, 7727),  # How keys and pasted text are sent.
    *(1005, 1006, 1007, 1015, 1016),  # How the mouse is reported.
    *(3, 4, 5, 6, 7, 12, 25, 45, 69, 80, 2026, 2027, 8452),  # Drawing.
    *(47, 1047, 1048, 1049),  # The alternate screen.
)
_TEXT = r"[^\x00-\x1f\x7f-\x9f\udc80-\udcff]"
_COLOUR = r"(?:#[0-9a-fA-F]{3,12}|rgba?:[0-9a-fA-F/]{5,19}|[a-zA-Z][a-zA-Z0-9 ]{0,30})"
_END = r"(?:\x07|\x1b\\)"
_ALLOWED = {
    Kind.DISPLAY: (
        r"\[[0-9;:]*[@A-MPSTXZ`abdefgmrsu]",  # Moving, erasing, scrolling, margins and colours.
        r"\[(?:4|34)[hl]|\[\?[0-2]?[JK]|\[!p",  # Insert mode, cursor, selective erase, soft reset.
        r'\[[0-9]?[ "]q|\[[0-9;]*\$[vxz]',  # The cursor's shape; rectangles.
        r"\[2[23](?:;[0-2]){0,2}t",  # Saving and restoring the title.
        r"\[>[0-9;]*[mn]|\[<[0-9]*u|\[[>=][01]?(?:;[1-3])?u",  # How modified keys are sent.
        r"[78=>DEHMcg]|[()*+][0-2ABKU]|#[3-68]|%G",
        rf"\][0-2];{_TEXT}*{_END}",  # The title.
        rf"\]8;[\w=:.-]*;(?:(?:https?|file|mailto):{_TEXT}*)?{_END}",  # A link.
        rf"\](?:1[0-2]|4;[0-9]+);{_COLOUR}{_END}|\](?:104[0-9;]*|11[0-2];?){_END}",
        rf"\]133;[A-D](?:;[0-9]+)?{_END}",  # Marks around a prompt.
        # Progress and notifications. After `9;` any other number is a command to ConEmu.
        rf"\](?:9;4;[0-9;]*|(?:9;(?![0-9])|777;notify;){_TEXT}*){_END}",
        rf"\]99;(?:(?:i=[\w-]+|d=[01]|p=title|p=body|a=focus):?)*;{_TEXT}*{_END}",
        r'P[0-9;]*q[?-~0-9;!"#$\r\n-]*\x1b\\',  # A sixel picture.
    ),
    Kind.CLIPBOARD: (rf"\]52;[cpqs0-7]*;[A-Za-z0-9+/=]*{_END}",),
    Kind.QUERY: (
        r"\[(?:[56]|\?6|\?996)n|\[>?0?c|\[>0?q",  # Cursor, status, kind and version.
        r"\[\??[0-9]+\$p|\[\?u|\[\?4m",  # Which modes it has.
        r"\[1[468]t|\[\?[12];[14](?:;0)?S",  # Its size.
        r"\[[>=][0-9]+(?:;[1-3])?u",  # Kitty's keyboard protocol, which can report key releases.
        rf"\](?:1[0-2]|4;[0-9]+);\?{_END}",  # Its colours.
        r"P\$q(?:m| q)\x1b\\",  # The style of its text and cursor.
    ),
}
_KINDS = [(kind, re.compile("|".join(each), re.ASCII)) for kind, each in _ALLOWED.items()]
_MODES = re.compile(r"\[\?([0-9;]+)([hl])")

# A sequence as far as it goes, or else one control character that is no part of ordinary text.
# The surrogates stand for the bytes of C1 controls outside UTF-8.
_CONTROL = re.compile(
    r"\x1b(?:\[[0-?]{0,256}[ -/]{0,4}(?P<csi>[@-~])?"
    r"|[\]PX^_k][^\x07\x18\x1a\x1b]*(?:(?P<string>\x07|\x1b\\)|\x1b\Z)?"
    r"|[ -/]{0,4}(?P<short>[0-~])?)"
    r"|(?P<single>[\x01-\x06\x10-\x1a\x1c-\x1f\x80-\x9f\udc80-\udc9f])"
)


def _kind_of(body: str) -> Kind:
    """`body` is a sequence without its first character."""
    return next((kind for kind, pattern in _KINDS if pattern.fullmatch(body)), Kind.UNKNOWN)


def _kind_of_mode(mode: int, switch: str) -> Kind:
    if mode in REPORTING_MODES:
        return Kind.QUERY if switch == "h" else Kind.DISPLAY
    return Kind.DISPLAY if mode in _OTHER_MODES else Kind.UNKNOWN


class Filter:
    """Its output ends between sequences, wherever its input was cut.

    `admits` has the last word on each sequence that sets the clipboard or asks something.
    """

    def __init__(self, admits: Callable[[Kind, str], bool]) -> None:
        self._admits = admits
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._unfinished = ""

    def feed(self, output: bytes) -> bytes:
        text, self._unfinished = self._unfinished + self._decoder.decode(output), ""
        return _CONTROL.sub(self._replacement, text).encode(errors="surrogateescape")

    def _replacement(self, found: re.Match[str]) -> str:
        sequence = found[0]
        if found.lastgroup == "single":
            return ""
        if found.lastgroup is None:
            if found.end() == len(found.string):
                # Of one that is too long, keep only enough to know where it ends.
                too_long = "\x1bX\x1b" if sequence.endswith("\x1b") else "\x1bX"
                self._unfinished = sequence if len(sequence) <= LONGEST else too_long
            return ""
        if modes := _MODES.fullmatch(sequence, 1):
            numbers = map(int, filter(None, modes[1].split(";")))
            kept = [str(n) for n in numbers if self._passes(_kind_of_mode(n, modes[2]), sequence)]
            return f"\x1b[?{';'.join(kept)}{modes[2]}" if kept else ""
        return sequence if self._passes(_kind_of(sequence[1:]), sequence) else ""

    def _passes(self, kind: Kind, sequence: str) -> bool:
        return kind == Kind.DISPLAY or (kind != Kind.UNKNOWN and self._admits(kind, sequence))
