"""Why `apply` left a change out. Callers get strings; our own code looks only at their types."""


class ByRule(str):
    """Such a change is never brought in unasked, so leaving it is no failure."""


class Unsupported(ByRule):
    """It can never be applied, so it does not keep its stage alive."""


class Declined(str):
    """The user said no."""


class Unselected(str):
    """The user named other paths. It is not reported."""


CONFLICT = "the host has changed it since the stage began; --theirs takes the stage's side"
BEING_WRITTEN = "a program on the host has it open for writing; apply again when that has ended"
UNREADABLE = "you may not read it, so `jail undo` could not bring it back; move or remove it first"
NOT_SHOWN = "`jail diff` has not shown it as it is now; look again"
NOT_ASKED = "it has changed since you were asked; apply again"
NOT_EMPTY = "it holds files that were left"
EXECUTED = ByRule("the host would execute it; name it to apply it")
SPECIAL = Unsupported("only files, directories and links are applied")
KEPT = Unsupported("you have moved it or checked it out, so it stays")
NOT_CONFIRMED = Declined("not confirmed")
PRIVATE = Unsupported("git did not make it, so it stays in the jail's repository")
UNSELECTED = Unselected("not selected")
