"""What private repositories and checkpoints cost, on 20,000 files and 1,000 refs.

    python benchmarks/git.py [PYTHON]

PYTHON is an interpreter with the last release installed, to compare with.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

from timing import interleaved, plain, report, rest

import jail

FILES, REFS = 20_000, 1_000
RENAMES = (
    "import os\nopen('a', 'w')\nfor _ in range(2000): os.rename('a', 'b'); os.rename('b', 'a')"
)
TIMED = "import time; began = time.perf_counter(); exec({!r}); print(time.perf_counter() - began)"
# For each line that it reads, it runs one command in an open jail.
OPEN_JAIL = """
import sys, jail
with jail.Jail("agent") as opened:
    for _ in sys.stdin:
        for _ in range(50): opened.run(["true"])
        print(flush=True)
"""


def git(*arguments: str, input: str = "") -> str:
    done = subprocess.run(
        ["git", *arguments], input=input, text=True, capture_output=True, check=True
    )
    return done.stdout


def make_repository() -> None:
    for number in range(FILES):
        os.makedirs(directory := f"src/{number // 400}/{number // 20}", exist_ok=True)
        with open(f"{directory}/{number}.txt", "w") as file:
            file.write(f"{number}\n" * 50)
    for line in ("init -q", "config user.name A", "config user.email a@example.com", "add -A"):
        git(*line.split())
    git("-c", "gc.auto=0", "commit", "-qm", "first")
    git(
        "update-ref", "--stdin", input="".join(f"create refs/tags/t{n} HEAD\n" for n in range(REFS))
    )
    git("gc", "-q")


def launches(pythons: dict[str, str]) -> None:
    for profile in ("agent", "dev"):
        run = ["-Pm", "jail", "run", "-p", profile, "true"]
        began = time.perf_counter()
        plain([sys.executable, *run])
        print(f"\nThe first launch of {profile} took {time.perf_counter() - began:.2f} s")
        works = {name: partial(plain, [python, *run]) for name, python in pythons.items()}
        report(f"A later launch of {profile}", interleaved(dict(works), 15, rest), 1.3)


def beside_a_plain_run() -> None:
    run = [sys.executable, "-Pm", "jail", "run"]
    works = {
        "a plain run": partial(plain, [*run, "true"]),
        "jail run -p agent": partial(plain, [*run, "-p", "agent", "true"]),
    }
    report("The process, in this repository", interleaved(works, 15, rest), 2.0)


def submodules(top: str) -> None:
    """Checked-out ones, each with a repository of its own."""
    head = git("rev-parse", "HEAD").strip()
    for name, count in (("none", 0), ("many", 500)):
        git("init", "-q", f"{top}/{name}")
        for number in range(count):
            git("init", "-q", "--template=", f"{top}/{name}/m{number}")
        entries = "".join(f"160000 {head}\tm{number}\n" for number in range(count))
        git("-C", f"{top}/{name}", "update-index", "--index-info", input=entries)
    with jail.Jail("dev", f"{top}/none") as none, jail.Jail("dev", f"{top}/many") as many:
        works = {
            "no submodule": lambda: none.run(["true"]),
            "jail, 500": lambda: many.run(["true"]),
        }
        report("`true` in an open jail", interleaved(works, 1000), 1.05)


def open_commands(pythons: dict[str, str]) -> None:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    callers = {
        name: subprocess.Popen([python, "-Pc", OPEN_JAIL], **pipes)
        for name, python in pythons.items()
    }

    def ask(caller: subprocess.Popen) -> None:
        caller.stdin.write(b"\n")
        caller.stdout.readline()

    works = {name: partial(ask, caller) for name, caller in callers.items()}
    report("50 commands that do not touch git", interleaved(dict(works), 31, rest), 1.0)
    for caller in callers.values():
        caller.communicate()


def commits(opened: jail.Jail) -> None:
    delays = []
    for number in range(9):
        script = f"echo {number} >> src/0/0/0.txt; git commit -qam {number}; date +%s.%N"
        ended = float(opened.run(["sh", "-ec", script], check=True).stdout)
        delays.append(time.time() - ended)
        assert git("log", "-1", "--format=%s") == f"{number}\n"
    median = sorted(delays)[len(delays) // 2]
    verdict = "met" if median <= 0.3 else "MISSED"
    print(f"\nA commit is on the host {median:.2f} s after its command  target 0.3 s: {verdict}")


def renames(opened: jail.Jail) -> None:
    """Timed inside, so that starting Python does not hide the difference."""
    command = ["/usr/bin/python3", "-c", TIMED.format(RENAMES)]
    times: dict[str, list[float]] = {"no jail": [], "jail": []}
    for _ in range(21):
        times["no jail"].append(float(subprocess.check_output(command)))
        times["jail"].append(float(opened.run(command, check=True).stdout))
    report("4,000 renames", times, 1.05)


if __name__ == "__main__":
    compared = {"the last release": os.path.abspath(sys.argv[1])} if sys.argv[1:] else {}
    compared["jail"] = sys.executable
    with tempfile.TemporaryDirectory() as top:
        os.environ["XDG_STATE_HOME"] = f"{top}/state"
        os.mkdir(f"{top}/workspace")
        os.chdir(f"{top}/workspace")
        make_repository()
        launches(compared)
        beside_a_plain_run()
        open_commands(compared)
        submodules(top)
        with jail.Jail("agent") as box:
            commits(box)
            renames(box)
