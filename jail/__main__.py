"""The `jail` command."""

import gc
import os
import sys


def main() -> None:
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:  # It is closed, so a socket of ours would get its number.
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
            setattr(sys, name, os.fdopen(fd, "w" if fd else "r", errors="replace", closefd=False))
    if sys.argv[1:2] in (["run"], ["shell"], ["exec"]):
        gc.disable()  # While importing, which makes many objects and no garbage.
    if sys.argv[1:2] in (["run"], ["shell"]):
        from jail.owner import forkserver

        forkserver.start_by_fork()  # It loads its half of the code while we load ours.
    from jail.cli.main import main as command_line

    command_line()


if __name__ == "__main__":
    # `python -m` puts the current directory first on the path, and that is often the workspace.
    if not sys.flags.safe_path:
        del sys.path[0]
    main()
