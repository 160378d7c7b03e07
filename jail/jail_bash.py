"""The `jail-bash` command: bash, in the named jail $JAIL_NAME.

Claude Code takes a program for its shell only if the path has "bash" or "zsh" in it.
"""

import os
import sys

from jail import __main__
from jail.terminal import console


def main() -> None:
    """It keeps the arguments, directory, streams and status, and never runs a shell on the host."""
    name = os.environ.get("JAIL_NAME")
    if not name:
        console.say("set JAIL_NAME to the name of a jail that `jail start` has opened")
        sys.exit(console.FAILED)
    try:
        directory = os.getcwd()
    except OSError as error:
        console.say(f"cannot find the current directory: {error.strerror}")
        sys.exit(console.FAILED)
    sys.argv[1:] = ["exec", "--cwd", directory, "--", name, "bash", *sys.argv[1:]]
    __main__.main()
