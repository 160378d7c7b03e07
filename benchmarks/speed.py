"""`make bench`: what a jail costs, as ratios in one run. Name sections to run only those."""

import compileall
import itertools
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import floors
import peers
import tunnel
from timing import Work, interleaved, plain, report, rest

import jail

BARE = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "true"]
SPARES, BATCH = 4, 50
SCRIPT = str(Path(sys.executable).with_name("jail"))
# What `jail run` would cost if none of its own code took any time.
RUN_FLOOR = f"""
import gc
gc.disable()
import ctypes, os, sys, types
sonames = {{"c": "libc.so.6", "seccomp": "libseccomp.so.2"}}  # As jail does, to spare ldconfig.
ctypes.util = sys.modules["ctypes.util"] = types.SimpleNamespace(find_library=sonames.get)
import typing, psutil, prctl, pyseccomp
os._exit(os.waitpid(os.posix_spawnp("bwrap", {BARE}, os.environ), 0)[1] != 0)
"""
# The same for `jail exec`: the modules for a socket, and an unjailed `true`.
EXEC_FLOOR = """
import os, _socket, select
os._exit(os.waitpid(os.posix_spawnp("true", ["true"], os.environ), 0)[1] != 0)
"""
IMPORTS = "import gc, os; gc.disable(); import jail.cli.main, {}; os._exit(0)"


def open_jail() -> None:
    with jail.Jail() as reader, jail.Jail("dev") as dev, floors.relayed() as relayed:
        works = {
            "subprocess.run": lambda: plain(["true"]),
            "jail.Jail, reader": lambda: reader.run(["true"], check=True),
            "jail.Jail, dev": lambda: dev.run(["true"], check=True),
        }
        report("`true` in an open jail", interleaved(works | relayed, 2000), 1.4)
    # Apart, since a peer that forks this process slows whatever runs next.
    if found := peers.working(peers.libraries()):
        baseline = {"subprocess.run": works["subprocess.run"]}
        report("The same with peers", interleaved(baseline | found, 300))


def fresh_jail() -> None:
    bare = {"bare bwrap": lambda: plain(BARE)}
    again = bare | {"jail.run": lambda: jail.run(["true"], check=True)}
    report("`true` with jail.run, called again after 20 ms", interleaved(again, 200, rest), 1.2)
    timeouts = itertools.cycle([30, 31])  # Two requests in turn, so that none is built ahead.
    works = bare | {
        "a first call": lambda: jail.run(["true"], timeout=next(timeouts), check=True),
        "the same, dev": lambda: jail.run(["true"], "dev", check=True),
    }
    report(
        "`true` in a jail that is built on the spot",
        interleaved(works | floors.bubblewrap(), 100, rest),
    )
    if found := peers.working(peers.libraries()):
        report("The same with peers", interleaved(bare | found, 100, rest))


def wait_until_full(spares: jail.Pool) -> None:
    while spares.ready < SPARES:
        time.sleep(0.001)


def pool() -> None:
    with jail.Pool(size=SPARES) as spares, jail.Jail() as opened, floors.relayed() as relayed:

        def refilled() -> None:
            wait_until_full(spares)
            rest()

        works = {
            "bare bwrap": lambda: plain(BARE),
            "jail.Pool": lambda: spares.run(["true"], check=True),
            "an open jail": lambda: opened.run(["true"], check=True),
            "subprocess.run": lambda: plain(["true"]),
        }
        works |= relayed | floors.plan_check()
        report("`true` from a ready pool", interleaved(works, 200, refilled), 0.5)


def back_to_back() -> None:
    """Each batch ends with a full pool, as it began, so that it pays for all of its jails."""
    with jail.Pool(size=SPARES) as spares:

        def batch(work: Work) -> None:
            for _ in range(BATCH):
                work()
            wait_until_full(spares)

        works = {
            "bare bwrap": lambda: plain(BARE),
            "jail.Pool": lambda: spares.run(["true"], check=True),
            "jail.run": lambda: jail.run(["true"], check=True),
        }
        works |= floors.bubblewrap()
        times = interleaved({name: partial(batch, work) for name, work in works.items()}, 7, rest)
    print("\nFresh jails back to back")
    rates = {name: BATCH / statistics.median(samples) for name, samples in times.items()}
    for name, rate in rates.items():
        ratio, verdict = rate / rates["bare bwrap"], ""
        if name == "jail.Pool":
            verdict = f"target 0.5x: {'met' if ratio >= 0.5 else 'MISSED'}"
        print(f"  {name:<26}{rate:6.0f} a second  {ratio:5.2f}x  {verdict}", flush=True)


def python(code: str) -> Work:
    return lambda: plain([sys.executable, "-c", code])


def process() -> None:
    works = peers.working(peers.firejail())
    target = 1.0 if works else None
    works |= {
        "python -c pass": python("pass"),
        "floor: libraries, bwrap": python(RUN_FLOOR),
        "the caller's imports": python(IMPORTS.format("jail.cli.execution")),
        "the fork server's": python(IMPORTS.format("jail.server.server")),
        "jail run -- true": lambda: plain([SCRIPT, "run", "--", "true"]),
        "the same, -p dev": lambda: plain([SCRIPT, "run", "-p", "dev", "--", "true"]),
    }
    with tempfile.TemporaryDirectory() as home:
        works |= peers.working(peers.codex(home)) | peers.working(peers.sandbox_runtime(home))
        report("The whole process", interleaved(works, 50, rest), target)


def named() -> None:
    works = {
        "python -c pass": python("pass"),
        "floor: no jail at all": python(EXEC_FLOOR),
        "its imports alone": python(IMPORTS.format("jail.features.named.cli.exec")),
        "jail exec NAME -- true": lambda: plain([SCRIPT, "exec", "bench", "--", "true"]),
    }
    started = jail.Jail.start("bench", "dev", idle="1m")
    try:
        with tempfile.TemporaryDirectory() as home:
            works |= peers.working(peers.codex(home))
            times = interleaved(works, 100, rest)
        report("The whole process, with a named jail", times, 1.5)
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
        "grep over 20,000 files": f"grep -r absent {os.getcwd()}/tree; test $? = 1",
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
    grep = ["/bin/sh", "-c", f"export LANG=C.UTF-8; {scripts['grep over 20,000 files']}"]
    if others := peers.working(peers.libraries(*grep, read=os.getcwd())):
        works = {"unjailed": lambda: plain(grep, env), **others}
        report("The same grep with peers", interleaved(works, 15))


SECTIONS = {
    "open": open_jail,
    "fresh": fresh_jail,
    "pool": pool,
    "rate": back_to_back,
    "process": process,
    "named": named,
    "work": real_work,
    "tunnel": tunnel.measure,
}

if __name__ == "__main__":
    compileall.compile_dir(os.path.dirname(jail.__file__), quiet=1)  # As installing it does.
    with tempfile.TemporaryDirectory() as state, tempfile.TemporaryDirectory() as workspace:
        os.chdir(workspace)
        # First, so that no baseline pays for a search of PATH.
        os.environ |= {"PATH": f"/usr/bin:{os.environ['PATH']}", "XDG_STATE_HOME": state}
        print("Limits by:", jail.run(["true"]).enforced["memory"])
        for name in sys.argv[1:] or SECTIONS:
            SECTIONS[name]()
