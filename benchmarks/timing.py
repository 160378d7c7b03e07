"""Timing several pieces of work against each other in one run."""

import random
import statistics
import subprocess
import time
from collections.abc import Callable

Work = Callable[[], object]


def interleaved(
    works: dict[str, Work], rounds: int, settle: Work = lambda: None
) -> dict[str, list[float]]:
    """Each round runs every work once, in a shuffled order. `settle` runs untimed before each."""
    chance, times = random.Random(0), {name: list[float]() for name in works}
    for work in works.values():
        work()
    for _ in range(rounds):
        for name in chance.sample(list(works), len(works)):
            settle()
            began = time.perf_counter()
            works[name]()
            times[name].append(time.perf_counter() - began)
    return times


def report(title: str, times: dict[str, list[float]], target: float | None = None) -> None:
    """The first entry is the baseline. The target applies to the entries that are jail's."""
    print(f"\n{title}")
    baseline = statistics.median(next(iter(times.values())))
    for name, samples in times.items():
        median, p99 = statistics.median(samples), sorted(samples)[int(len(samples) * 0.99)]
        ratio, verdict = median / baseline, ""
        if target and name.startswith("jail"):
            verdict = f"target {target}x: {'met' if ratio <= target else 'MISSED'}"
        figures = f"median {median * 1e3:8.2f} ms  p99 {p99 * 1e3:8.2f} ms  {ratio:5.2f}x"
        print(f"  {name:<26}{figures}  {verdict}", flush=True)


def plain(command: list[str], env: dict[str, str] | None = None) -> None:
    subprocess.run(command, env=env, capture_output=True, check=True)


def rest() -> None:
    """Let the last work's clearing up end, or it would slow the next and flatter a ratio."""
    time.sleep(0.02)
