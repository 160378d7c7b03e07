"""Whether cost stays put as things grow: the workspace, the audit log, the number of jails.

`scale.py capacity` measures only how many jails this host can hold and hand out.
"""

import contextlib
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
from timing import interleaved, plain, report, rest

import jail
from jail.features.audit.storage.recorder import Recorder

# `jail`, which then prints its peak memory. The figure of wait4 starts from its parent's.
WITH_PEAK = """
import atexit, jail.__main__
atexit.register(lambda: print(*(row for row in open("/proc/self/status") if "VmHWM" in row)))
jail.__main__.main()
"""


def workspace_of(top: Path, files: int) -> Path:
    for number in range(files):
        (folder := top / f"{number // 10_000}/{number // 100}").mkdir(parents=True, exist_ok=True)
        os.mknod(folder / str(number))
    return top


def launch_by_workspace(top: Path) -> None:
    """As a process, a launch checks each directory. A caller that lives on keeps its walk."""
    (empty := top / "small").mkdir()
    sizes = {"empty": empty, "jail, 200,000 files": workspace_of(top / "large", 200_000)}
    time.sleep(1)  # A directory that has just changed is read again each time.
    for profile in ("reader", "dev"):
        run = [sys.executable, "-Pm", "jail", "run", "-p", profile, "-w"]
        works = {name: partial(plain, [*run, path, "true"]) for name, path in sizes.items()}
        report(f"A later `jail run -p {profile}`, by workspace", interleaved(works, 20, rest), 2)
    for title, stage in (("writable", False), ("staged", True)):
        works = {
            name: partial(jail.run, ["true"], "dev", path, stage=stage)
            for name, path in sizes.items()
        }
        report(f"A later jail.run, by {title} workspace", interleaved(works, 50, rest), 2)


def audit_log(top: Path) -> None:
    who = {"agent_id": "agent", "task_id": "task", "jail": "0" * 12, "profile_digest": "0" * 16}
    events = (("low", "started", f"grep -r TODO src/{n}") for n in range(1_000_000))
    Recorder(f"{top}/full/jail", who).write_many("command", events)

    def launch(state: str) -> None:
        command = [sys.executable, "-m", "jail", "run", "-w", f"{top}/small", "true"]
        subprocess.run(command, env=os.environ | {"XDG_STATE_HOME": f"{top}/{state}"}, check=True)

    works = {"empty": lambda: launch("empty"), "a million records": lambda: launch("full")}
    report("A whole `jail run`, by the size of the audit log", interleaved(works, 30, rest))
    for words in (["check"], ["report", "-o", f"{top}/report.html"]):
        began, command = time.monotonic(), [sys.executable, "-Pc", WITH_PEAK, "audit", *words]
        said = subprocess.check_output(command, env=os.environ | {"XDG_STATE_HOME": f"{top}/full"})
        peak, spent = int(said.split()[-2]) / 1024, time.monotonic() - began
        verdict = "met" if peak < 200 else "MISSED"
        print(f"  audit {words[0]}: {spent:.1f} s, peak {peak:.0f} MB  target 200 MB: {verdict}")


def held() -> dict[str, float]:
    """What this process and its jails hold. Only root can read a launcher's PSS."""
    caller = psutil.Process()
    family = [caller, *caller.children(recursive=True)]
    amounts: dict[str, float] = {
        "descriptors in the caller": caller.num_fds(),
        "processes and threads": sum(process.num_threads() for process in family),
    }
    if os.geteuid() == 0:
        servers = caller.children()
        amounts["descriptors in the fork server"] = sum(server.num_fds() for server in servers)
        amounts["MB of PSS"] = sum(process.memory_full_info().pss for process in family) / 1e6
    return amounts


def kinds_of_jail(top: Path) -> dict[str, tuple[str, dict[str, object]]]:
    (top / "root/bin").mkdir(parents=True)
    shutil.copy("/bin/busybox", top / "root/bin/true")  # From busybox-static.
    (top / "project").mkdir()
    subprocess.run(["git", "init", "-q", top / "project"], check=True)
    return {
        "scratch": ("task", {}),
        "image": ("task", {"image": jail.import_image(top / "root", "scale").name}),
        "scratch, with a proxy": ("task", {"allow_host": ["example.com"]}),
        "dev, in a repository": ("dev", {"workspace": top / "project"}),
    }


def idle_cost(profile: str, options: dict[str, object], count: int = 100) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(jail.Jail(profile, **options)).run(["true"], check=True)
        time.sleep(1)  # So that earlier jails have gone.
        before = held()
        for _ in range(count):
            stack.enter_context(jail.Jail(profile, **options)).run(["true"], check=True)
        return {name: (amount - before[name]) / count for name, amount in held().items()}


def leases_a_second(profile: str, options: dict[str, object], count: int = 200) -> float:
    """Back to back, so that building and clearing up count."""

    def lease(_: int) -> None:
        with pool.take() as j:
            j.write_file("input", "x")
            j.run(["true"], check=True)
            j.read_file("input")

    workers = 2 * len(os.sched_getaffinity(0))
    with ThreadPoolExecutor(workers) as threads:
        with jail.Pool(profile, size=workers, **options) as pool:
            began = time.monotonic()
            list(threads.map(lease, range(count)))
        return count / (time.monotonic() - began)


def ceilings(each: dict[str, float]) -> dict[str, float]:
    """How many idle jails each limit of this host would allow, if nothing else used it."""

    def setting(name: str) -> int:
        return int(Path("/proc/sys", name.replace(".", "/")).read_text())

    tasks, descriptors = each["processes and threads"], each["descriptors in the caller"]
    found = {"ulimit -n": resource.getrlimit(resource.RLIMIT_NOFILE)[0] / descriptors}
    if in_server := each.get("descriptors in the fork server"):
        found["ulimit -Hn"] = resource.getrlimit(resource.RLIMIT_NOFILE)[1] / in_server
    if (most := resource.getrlimit(resource.RLIMIT_NPROC)[0]) != resource.RLIM_INFINITY:
        found["ulimit -u"] = most / tasks
    for name in ("kernel.pid_max", "kernel.threads-max"):
        found[name] = setting(name) / tasks
    for kind, used in {"user": 2, "mnt": 2, "pid": 1, "net": 1}.items():  # At most.
        found[f"user.max_{kind}_namespaces"] = setting(f"user.max_{kind}_namespaces") / used
    if "MB of PSS" in each:
        found["available memory"] = psutil.virtual_memory().available / 1e6 / each["MB of PSS"]
    return found


def capacity(top: Path) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    print(f"\nCapacity, with {len(os.sched_getaffinity(0))} cores at load {os.getloadavg()[0]:.1f}")
    for name, (profile, options) in kinds_of_jail(top).items():
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        each, rate = idle_cost(profile, options), leases_a_second(profile, options)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        print(f"  {name}: {rate:.0f} leases a second")
        print("    each idle jail: " + ", ".join(f"{n:.1f} {what}" for what, n in each.items()))
        if pss := each.get("MB of PSS"):
            print(f"    target 5 MB: {'met' if pss <= 5 else 'MISSED'}")
        lowest = sorted(ceilings(each).items(), key=lambda item: item[1])
        print("    jails allowed by " + ", ".join(f"{what}: {n:,.0f}" for what, n in lowest))
    instances = Path("/proc/sys/fs/inotify/max_user_instances").read_text().strip()
    print(f"  inotify instances, one for each caller and each jail with patterns: {instances}")


if __name__ == "__main__":
    sections = {each.__name__: each for each in (launch_by_workspace, capacity, audit_log)}
    if sys.argv[1:] not in ([], ["capacity"], ["launch_by_workspace"]):
        sys.exit("usage: scale.py [capacity | launch_by_workspace]")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_STATE_HOME"] = f"{scratch}/state"
        for name in sys.argv[1:] or sections:
            sections[name](Path(scratch))
