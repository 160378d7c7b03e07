"""Whether cost stays put as things grow: the workspace, the audit log, the number of jails."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from timing import interleaved, report, rest

import jail
from jail.audit.recorder import Recorder


def workspace_of(top: Path, files: int) -> Path:
    for number in range(files):
        (folder := top / f"{number // 10_000}/{number // 100}").mkdir(parents=True, exist_ok=True)
        os.mknod(folder / str(number))
    return top


def launch_by_workspace(top: Path) -> None:
    small, large = workspace_of(top / "small", 100), workspace_of(top / "large", 200_000)
    for title, stage in (("writable", False), ("staged", True)):
        works = {
            f"{name} files": lambda path=path, stage=stage: jail.run(
                ["true"], "dev", path, stage=stage
            )
            for name, path in (("100", small), ("200,000", large))
        }
        report(f"Launch, by the size of a {title} workspace", interleaved(works, 100, rest))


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
        began, command = time.monotonic(), [sys.executable, "-m", "jail", "audit", *words]
        process = subprocess.Popen(command, env=os.environ | {"XDG_STATE_HOME": f"{top}/full"})
        _, process.returncode, usage = os.wait4(process.pid, 0)
        peak, spent = usage.ru_maxrss / 1024, time.monotonic() - began
        verdict = "met" if peak < 200 and not process.returncode else "MISSED"
        print(f"  audit {words[0]}: {spent:.1f} s, peak {peak:.0f} MB  target 200 MB: {verdict}")


def idle_memory(top: Path, count: int = 100) -> None:
    def total() -> int:
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(process.memory_full_info().pss for process in family)

    if os.geteuid() != 0:
        print("\nAn idle jail: not measured, as only root can read a launcher's PSS")
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(jail.Jail("dev", top / "small"))
        before = total()
        for _ in range(count):
            stack.enter_context(jail.Jail("dev", top / "small")).run(["true"], check=True)
        each = (total() - before) / count / 1e6
    print(f"\nAn idle jail: {each:.1f} MB of PSS  target 5 MB: {'met' if each <= 5 else 'MISSED'}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_STATE_HOME"] = f"{scratch}/state"
        for section in (launch_by_workspace, idle_memory, audit_log):
            section(Path(scratch))
