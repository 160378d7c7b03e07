"""Runs examples/ray_grade.py on two local nodes, and kills a worker in the middle of an attempt.

Usage: ray_cluster.py DIRECTORY SOURCE COUNT, in network and pid namespaces of its own.
"""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
from ray.cluster_utils import Cluster

EXAMPLE = Path(__file__).parents[1] / "examples/ray_grade.py"


def wait_for(condition, patience):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up on {condition.__name__}"
        time.sleep(0.2)
    return value


def in_jails():
    ours, found = os.readlink("/proc/self/ns/pid"), []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, FileNotFoundError, ProcessLookupError):
            try:
                is_ours = os.readlink(f"/proc/{process.pid}/ns/pid") == ours
            except PermissionError:  # A launcher lets nobody look.
                is_ours = False
            if not is_ours and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def worker_of_a_sleeping_snippet():
    """That snippet takes long enough to be interrupted for certain."""
    for process in in_jails():
        with contextlib.suppress(psutil.Error):
            if "solution.py" in process.cmdline() and time.time() - process.create_time() > 4:
                for parent in process.parents():
                    if "ray::Grader" in " ".join(parent.cmdline()):
                        return parent
    return None


def no_jail_is_left():
    return not in_jails()


def main(top, source, count):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    os.environ["RAY_TMPDIR"] = top
    cluster = Cluster()
    for name, more in (("first", {"include_dashboard": False}), ("second", {})):
        os.environ["XDG_STATE_HOME"] = f"{top}/{name}"  # As on two machines, each has a store.
        cluster.add_node(num_cpus=1, object_store_memory=80 << 20, **more)
    os.environ |= {"XDG_STATE_HOME": f"{top}/driver", "RAY_ADDRESS": cluster.address}
    driver = subprocess.Popen([sys.executable, EXAMPLE, source, count])
    worker = wait_for(worker_of_a_sleeping_snippet, 200)
    os.rename(source, f"{source}-gone")  # Each node has imported it, and must not need to again.
    worker.kill()
    assert driver.wait() == 0
    wait_for(no_jail_is_left, 30)
    cluster.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
