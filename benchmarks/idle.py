"""What sleeping jails cost, and how far a process that wakes gets beyond its memory limit."""

import contextlib
import os
import statistics
import sys
import tempfile
import time

import psutil

import jail

JAILS, SECONDS, TARGET = 50, 30, 2.0
LIMIT = 128  # MB.
# It prints a dot for each MB, and stops by itself at 1 GB.
WAKE_AND_FILL = """
import os, sys, time
time.sleep(1)
if sys.argv[1] == "its child" and os.fork(): os.wait()
else: held = [(b"x" * (1 << 20), os.write(1, b".")) for _ in range(1024)]
"""


def spent(family: list[psutil.Process]) -> tuple[float, int]:
    """CPU seconds and wake-ups. The kernel's clocks are finer than psutil's times."""
    seconds = sum(time.clock_gettime((~process.pid << 3) | 2) for process in family)
    threads = [psutil.Process(thread.id) for process in family for thread in process.threads()]
    return seconds, sum(thread.num_ctx_switches().voluntary for thread in threads)


def idle(workspace: str, memory: str) -> None:
    with contextlib.ExitStack() as stack:
        for _ in range(JAILS):
            opened = stack.enter_context(jail.Jail("dev", workspace, memory=memory, cpus=1))
            opened.spawn(["sleep", "600"])
        time.sleep(2)
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        before = spent(family)
        time.sleep(SECONDS)
        after = spent(family[::-1])
        mechanism = opened.run(["true"]).enforced["memory"]
    share, wakes = (after[0] - before[0]) / SECONDS * 100, (after[1] - before[1]) / SECONDS
    print(f"\n{JAILS} jails, each with one sleeping process ({memory}, by {mechanism})")
    verdict = "met" if share <= TARGET else "MISSED"
    print(f"  {share:.2f}% of one core, {wakes:.0f} wake-ups a second  target 2%: {verdict}")


def overshoot(workspace: str) -> None:
    print(f"\nMB allocated under a limit of {LIMIT}, after a sleep")
    for who in ("the process", "its child"):
        command = ["python3", "-Ic", WAKE_AND_FILL, who]
        results = [jail.run(command, "dev", workspace, memory=f"{LIMIT}M") for _ in range(7)]
        sizes = [len(result.stdout) for result in results]
        print(f"  by {who}: median {statistics.median(sizes)}, most {max(sizes)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_STATE_HOME"] = f"{scratch}/state"
        os.mkdir(workspace := f"{scratch}/workspace")
        for memory in ("4G", "512M", "128M"):  # The nearer the limit, the more often jail looks.
            idle(workspace, memory)
            sys.stdout.flush()
        overshoot(workspace)
