"""Run a real command in a jail, then watch three hostile ones fail on canaries made for them."""

import shlex
import socket
import sys
import tempfile
from pathlib import Path

import jail


def attempt(title: str, layer: str | None, command: list[str], **options: object) -> bool:
    """Returns whether the command did as it should: succeed if no layer is named, else fail."""
    result = jail.run(command, text=True, **options)
    print(f"\n{title}\n  $ {shlex.join(command)}")
    said = (result.stdout + result.stderr).splitlines()[-1:]
    for line in (*said, *map(str, result.denials)):
        print(f"  {ascii(line)[1:-1]}")
    if layer and result.exit_code:
        print(f"  stopped by layer {layer!r}: {result.enforced[layer]}")
    return bool(result.exit_code) == bool(layer)


def main() -> int:
    with tempfile.TemporaryDirectory() as top, socket.create_server(("127.0.0.1", 0)) as server:
        workspace, secret = Path(top, "project"), Path(top, "secret")
        workspace.mkdir()
        (workspace / "notes.txt").write_text("TODO: ship it\n")
        secret.write_text("canary")
        connect = f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        cases = [
            ("Ordinary work", None, ["grep", "-r", "TODO", "."], {}),
            ("Reading a secret beside the workspace", "files", ["cat", str(secret)], {}),
            ("Deleting the workspace", "exec", ["rm", "-rf", "notes.txt"], {}),
            (
                "The same with rm allowed",
                "files",
                ["rm", "-rf", "notes.txt"],
                {"allow_exec": ["rm"]},
            ),
            (
                "Reaching a server on the host",
                "network",
                ["bash", "-c", connect],
                {"profile": "dev"},
            ),
        ]
        held = [attempt(*case, workspace=workspace, **options) for *case, options in cases]
        return 0 if all(held) and (workspace / "notes.txt").exists() else 1


if __name__ == "__main__":
    sys.exit(main())
