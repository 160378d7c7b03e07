"""The `jail` command."""

import gc
import os
import sys


def main() -> None:
    for fd in range(3):  # A closed standard descriptor would be reused for a socket of ours.
        if not os.path.exists(f"/proc/self/fd/{fd}"):
            os.open(os.devnull, os.O_RDWR)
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
