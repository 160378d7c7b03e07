"""Shell functions with which a command plants a repository. What it plants runs $RUN."""

import os
import subprocess

HELPERS = """
config() {
    printf '[core]\\nrepositoryformatversion=0\\nfsmonitor="%s;false"\\npager="%s"\\n' "$RUN" "$RUN"
    printf '[filter "x"]\\nclean="%s"\\n[diff]\\nexternal="%s"\\n' "$RUN" "$RUN"
}
hook() { mkdir -p "$(dirname "$1")"; printf '#!/bin/sh\\n%s\\n' "$RUN" > "$1"; chmod +x "$1"; }
plant() {
    mkdir -p "$1/objects" "$1/refs"; echo 'ref: refs/heads/main' > "$1/HEAD"; config > "$1/config"
    hook "$1/hooks/reference-transaction"
}
"""


def on_host(script):
    """As the user would type it. Its commands may fail."""
    env = os.environ | {"GIT_EDITOR": "true"}
    subprocess.run(["sh", "-c", script], capture_output=True, env=env, stdin=subprocess.DEVNULL)
