"""Settings by which git in a jail stops at certain commands, and says why."""

from collections.abc import Mapping

from jail.features.git.storage.settings import Settings

# Only that command reads the setting. It ends at a value that is no boolean, and prints the value.
_READ_BY = {
    "add": "add.ignoreerrors",
    "am": "am.messageid",
    "checkout": "checkout.guess",
    "clean": "clean.requireforce",
    "commit": "commit.status",
    "merge": "merge.defaulttoupstream",
    "push": "push.followtags",
    "rebase": "rebase.autosquash",
    "stash": "stash.showstat",
    "tag": "tag.gpgsign",
    "worktree": "worktree.guessremote",
    # Others read these too, and must meet their own first.
    "status": "status.relativepaths",  # Also read by `commit`.
    "cherry-pick": "commit.gpgsign",
    "any": "core.quotepath",
}
COMMITTING = "am cherry-pick commit merge rebase"
WRITING = f"{COMMITTING} add checkout clean push stash tag worktree"


def refusing(reasons: Mapping[str, str]) -> Settings:
    """`reasons` go by command."""
    return [(key, reasons[command]) for command, key in _READ_BY.items() if command in reasons]
