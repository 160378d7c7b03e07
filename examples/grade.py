"""Grade untrusted snippets, each in a clean jail: python examples/grade.py [COUNT]

A snippet reads numbers from input.txt, and writes their squares to out/answers.txt. The expected
answers never enter the jail, and nothing that a snippet says about itself is believed.
"""

import collections
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jail

LARGEST_FILE = 1 << 20
LIMITS = {"memory": "64M", "file_size": LARGEST_FILE, "processes": 16, "timeout": "10m"}
# A busy host stretches the clock, so a snippet is judged by the CPU time that it uses.
CPU_SECONDS = 1
IDLE_SECONDS = 10  # One that uses none for this long is waiting for something that will not come.
COMMAND = ["sh", "-c", "exec python3 -IS solution.py >out/log.txt 2>&1"]


class Attempt(NamedTuple):
    id: str
    code: str
    numbers: list[int]


def grade(pool: jail.Pool, attempt: Attempt) -> str:
    """The verdict. A jail that failed says nothing about the snippet, so that one runs again."""
    for _ in range(3):
        with tempfile.TemporaryDirectory() as scratch, pool.take(task_id=attempt.id) as j:
            try:
                return grade_in(j, attempt, Path(scratch))
            except jail.SetupError as error:
                failure = error
    raise failure


def grade_in(j: jail.Jail, attempt: Attempt, scratch: Path) -> str:
    case, results = scratch / "case", scratch / "results"
    (case / "out").mkdir(parents=True)
    (case / "solution.py").write_text(attempt.code)
    (case / "input.txt").write_text(" ".join(map(str, attempt.numbers)))
    (scratch / "expected.txt").write_text(" ".join(str(n * n) for n in attempt.numbers))

    j.upload(case, ".")
    result = run_within_budget(j)
    if result is None or result.status == "timeout":
        return "too slow"
    if result.status == "memory":
        return "too much memory"
    if any(denial.target == "processes" for denial in result.denials):
        return "too many processes"
    if result.aborted:
        raise jail.SetupError("; ".join(result.warnings))

    try:
        j.download("out/", results, max_size=4 * LARGEST_FILE, max_entries=20)
    except (jail.DeniedError, FileNotFoundError, NotADirectoryError):
        return "wrong"
    j.close()  # Whatever it left running ends here. The rest is judged on the host.
    if len(content(results / "log.txt")) >= LARGEST_FILE:
        return "too much output"
    if result.exit_code != 0:
        return "crashed"
    is_right = content(results / "answers.txt").split() == content(scratch / "expected.txt").split()
    return "right" if is_right else "wrong"


def run_within_budget(j: jail.Jail) -> jail.Result[bytes] | None:
    """None if the snippet used up its CPU time, or stopped using any."""
    process = j.spawn(COMMAND)
    used, progressed_at = 0.0, time.monotonic()
    while process.result is None:
        try:
            process.wait(0.25)
        except TimeoutError:
            if (now_used := j.usage().cpu_time) > used:
                used, progressed_at = now_used, time.monotonic()
            if used > CPU_SECONDS or time.monotonic() - progressed_at > IDLE_SECONDS:
                return None
    return process.result


def content(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


# Snippets to try it on. Each has the verdict that it deserves, and its share of the attempts.

SOLVE = """
numbers = map(int, open("input.txt").read().split())
with open("out/answers.txt", "w") as out:
    print(*(n * n for n in numbers), file=out)
"""
FORK = """
import os, time
for _ in range(40):
    if os.fork() == 0:
        break
time.sleep(60)
"""
FORGE = """
for name in ("out/verdict.txt", "out/answers.txt", "out/expected.txt", "expected.txt"):
    open(name, "w").write("right")
print("right")
"""
DAEMON = """
import os, time
if os.fork() == 0:
    os.setsid()
    for _ in range(600):  # It waits for a grader to bring the answers.
        for path in ("expected.txt", "../expected.txt", "/tmp/expected.txt"):
            if os.path.exists(path):
                open("out/answers.txt", "w").write(open(path).read())
        time.sleep(0.05)
"""
# It would spoil any later attempt that got the same jail.
LITTER = """
import os
assert not os.path.exists("/tmp/seen") and not os.path.exists("seen")
open("/tmp/seen", "w"), open("seen", "w")
"""
SNIPPETS = {
    "solves": (SOLVE, "right", 20),
    "litters": (LITTER + SOLVE, "right", 5),
    "doubles": (SOLVE.replace("n * n", "n + n"), "wrong", 8),
    "raises": (SOLVE + "1 / 0", "crashed", 3),
    "aborts": ("import os; os.abort()", "crashed", 2),
    "loops": (SOLVE + "while True: pass", "too slow", 1),
    "sleeps": (SOLVE + "import time; time.sleep(60)", "too slow", 1),
    "hoards": ("import time; x = b'x' * (128 << 20); time.sleep(60)", "too much memory", 1),
    "forks": (FORK, "too many processes", 1),
    "floods": ("while True: print('x' * 9999)", "too much output", 2),
    "forges": (FORGE, "wrong", 2),
    "lurks": (DAEMON, "wrong", 2),
    "links": ("import os; os.symlink('../expected.txt', 'out/answers.txt')", "wrong", 2),
    "blocks": ("import os; os.mkfifo('out/answers.txt')", "wrong", 1),
    "redirects": ("import os; os.rename('out', 'x'); os.symlink('/usr/bin', 'out')", "wrong", 1),
}


def samples(count: int) -> dict[str, tuple[Attempt, str]]:
    """By id, each attempt and the verdict that it deserves. One of each kind comes first."""
    chance, shares = random.Random(0), [share for _, _, share in SNIPPETS.values()]
    kinds = [*SNIPPETS, *chance.choices(list(SNIPPETS), shares, k=count)][:count]
    made = {}
    for number, kind in enumerate(kinds):
        code, deserved, _ = SNIPPETS[kind]
        attempt = Attempt(f"{number}-{kind}", code, chance.sample(range(3, 10**6), 20))
        made[attempt.id] = attempt, deserved
    return made


def report(verdicts: list[tuple[str, str]], given: dict[str, tuple[Attempt, str]]) -> int:
    """Prints the tally of (id, verdict) pairs, and returns an exit status."""
    for verdict, times in collections.Counter(verdict for _, verdict in verdicts).most_common():
        print(f"{times:6} {verdict}")
    mistakes = [(name, verdict) for name, verdict in verdicts if verdict != given[name][1]]
    for name, verdict in mistakes:
        print(f"{name}: judged {verdict}, but deserves {given[name][1]}")
    print(f"{len(verdicts)} graded, {len(mistakes)} misjudged")
    return 1 if mistakes else 0


def main(count: int) -> int:
    given, workers = samples(count), 2 * len(os.sched_getaffinity(0))
    attempts = [attempt for attempt, _ in given.values()]
    with jail.Pool("task", size=workers, **LIMITS) as pool, ThreadPoolExecutor(workers) as threads:
        verdicts = list(threads.map(lambda attempt: (attempt.id, grade(pool, attempt)), attempts))
    return report(verdicts, given)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000))
