"""How long a running command can read `.env` after the host has saved it by rename."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import jail

SAVES, TARGET_MS = 200, 50

# After each save it prints the time at which `.env` is covered again, and whether it ever
# saw the content. The jail and the host share the monotonic clock.
READER = """
import sys, time
for _ in sys.stdin:
    seen = False
    while "value" in open(".env").read():
        seen = True
        time.sleep(0.0002)
    print(time.monotonic(), seen, flush=True)
"""


def measure(workspace: Path) -> None:
    (workspace / ".env").write_text("KEY=value\n")
    windows, exposed = list[float](), 0
    with jail.Jail("dev", workspace) as opened, opened.spawn(["python3", "-c", READER]) as reader:
        for _ in range(SAVES + 1):
            time.sleep(0.05)
            (workspace / "saving").write_text("KEY=value\n")
            began = time.monotonic()
            (workspace / "saving").rename(workspace / ".env")
            reader.stdin.write(b"\n")
            covered, seen = reader.stdout.readline().split()
            windows.append((float(covered) - began) * 1e3)
            if seen == b"True":
                exposed += 1
    windows = sorted(windows[1:])  # The first includes Python's start.
    p99 = windows[int(SAVES * 0.99) - 1]
    print(f"\nFrom a save of .env until it is covered again; {exposed} saves were read meanwhile")
    print(
        f"  median {statistics.median(windows):.1f} ms  p99 {p99:.1f} ms  most {windows[-1]:.1f} ms"
        f"  target {TARGET_MS} ms: {'met' if p99 <= TARGET_MS else 'MISSED'}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_STATE_HOME"] = f"{scratch}/state"
        (project := Path(scratch, "project")).mkdir()
        measure(project)
