"""`make bench`: what a jail costs, as ratios in one run. Name sections to run only those."""

import compileall
import os
import sys
import tempfile
import time
from pathlib import Path

import peers
import tunnel
from timing import interleaved, plain, report, rest

import jail

BARE = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "true"]


def open_jail() -> None:
    with jail.Jail() as reader, jail.Jail("dev") as dev:
        works = {
            "subprocess.run": lambda: plain(["true"]),
            "jail.Jail, reader": lambda: reader.run(["true"], check=True),
            "jail.Jail, dev": lambda: dev.run(["true"], check=True),
        }
        report("`true` in an open jail", interleaved(works, 2000), 1.2)
    # Apart, since a peer that forks this process slows whatever runs next.
    if found := peers.working(peers.libraries()):
        baseline = {"subprocess.run": works["subprocess.run"]}
        report("The same with peers", interleaved(baseline | found, 300))


def fresh_jail() -> None:
    bare = {"bare bwrap": lambda: plain(BARE)}
    works = bare | {"jail.run": lambda: jail.run(["true"], check=True)}
    report("`true` in a fresh jail", interleaved(works, 200, rest), 2.0)
    if found := peers.working(peers.libraries()):
        report("The same with peers", interleaved(bare | found, 100, rest))


def pool() -> None:
    with jail.Pool(size=4) as spares:

        def refilled() -> None:
            while spares.ready < 4:
                time.sleep(0.001)
            rest()

        works = {
            "bare bwrap": lambda: plain(BARE),
            "jail.Pool": lambda: spares.run(["true"], check=True),
        }
        report("`true` from a ready pool", interleaved(works, 200, refilled), 0.35)
        works["jail.run"] = lambda: jail.run(["true"], check=True)
        for name, work in works.items():
            refilled()
            began = time.perf_counter()
            for _ in range(300):
                work()
            print(f"  sustained, {name}: {300 / (time.perf_counter() - began):.0f} a second")


def process() -> None:
    compileall.compile_dir(os.path.dirname(jail.__file__), quiet=1)  # As installing it does.
    script = Path(sys.executable).with_name("jail")
    works = {
        "import click": lambda: plain([sys.executable, "-c", "import click"]),
        "jail run -- true": lambda: plain([str(script), "run", "--", "true"]),
    }
    works |= peers.working(peers.programs(os.getcwd()))
    report("The whole process", interleaved(works, 50, rest), 1.5)


def named() -> None:
    compileall.compile_dir(os.path.dirname(jail.__file__), quiet=1)
    script = str(Path(sys.executable).with_name("jail"))
    works = {
        "python -c pass": lambda: plain([sys.executable, "-c", "pass"]),
        "jail exec NAME -- true": lambda: plain([script, "exec", "bench", "--", "true"]),
    }
    started = jail.Jail.start("bench", "dev", idle="1m")
    try:
        report("The whole process, with a named jail", interleaved(works, 100, rest), 1.5)
    finally:
        started.stop()


def real_work() -> None:
    for number in range(20_000):
        (folder := Path(f"tree/{number // 100}")).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.txt").write_text(f"line {number}\n" * 200)
    for number in range(12):
        body = "".join(f"int f{number}_{n}(int x) {{ return x * {n} % 7; }}\n" for n in range(150))
        Path(f"m{number}.c").write_text(f"#include <stdio.h>\n{body}")
    scripts = {
        "300 execs": "for n in $(seq 300); do /bin/true; done",
        "grep over 20,000 files": "grep -r absent tree || true",
        "A C build": "gcc -O1 -shared -fPIC m*.c -o out.so",
    }
    env = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"}
    with jail.Jail("dev") as j:
        for title, script in scripts.items():
            command = ["sh", "-c", script]
            works = {
                "unjailed": lambda command=command: plain(command, env),
                "jail.Jail, dev": lambda command=command: j.run(command, env=env, check=True),
            }
            report(title, interleaved(works, 15), 1.05)


SECTIONS = {
    "open": open_jail,
    "fresh": fresh_jail,
    "pool": pool,
    "process": process,
    "named": named,
    "work": real_work,
    "tunnel": tunnel.measure,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as state, tempfile.TemporaryDirectory() as workspace:
        os.chdir(workspace)
        # First, so that no baseline pays for a search of PATH.
        os.environ |= {"PATH": f"/usr/bin:{os.environ['PATH']}", "XDG_STATE_HOME": state}
        print("Limits by:", jail.run(["true"]).enforced["memory"])
        for name in sys.argv[1:] or SECTIONS:
            SECTIONS[name]()
