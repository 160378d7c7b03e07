"""Peak memory of `jail audit check` and `report` on a log of a million records."""

import os
import subprocess
import sys
import tempfile
import time

from jail.audit.recorder import Recorder


def fill(state_home: str, records: int) -> None:
    who = {"agent_id": "agent", "task_id": "task", "jail": "0" * 12, "profile_digest": "0" * 16}
    events = (("low", "started", f"grep -r TODO src/{n}") for n in range(records))
    Recorder(f"{state_home}/jail", who).write_many("command", events)


def measure() -> None:
    print("\nAn audit log of a million records")
    with tempfile.TemporaryDirectory() as state:
        fill(state, 1_000_000)
        for words in (["check"], ["report", "-o", f"{state}/report.html"]):
            began, command = time.monotonic(), [sys.executable, "-m", "jail", "audit", *words]
            process = subprocess.Popen(command, env=os.environ | {"XDG_STATE_HOME": state})
            _, process.returncode, usage = os.wait4(process.pid, 0)
            peak, spent = usage.ru_maxrss / 1024, time.monotonic() - began
            verdict = "met" if peak < 200 and not process.returncode else "MISSED"
            print(f"  {words[0]:<8}{spent:5.1f} s, peak {peak:.0f} MB  target 200 MB: {verdict}")


if __name__ == "__main__":
    measure()
