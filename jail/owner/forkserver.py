"""An owner's handle on its fork server, which is started once and again if it dies."""

import _thread
import atexit
import os
import time

from jail.linux.descriptors import poller
from jail.linux.opener import Opener
from jail.protocol.channel import Channel

# Both processes need these, and what they import. Loaded before the fork, they are loaded once.
_SHARED = (
    "signal",
    "threading",
    "weakref",
    "tomllib",
    "jail.feature_table",
    "jail.linux.inotify",
    "jail.plan.rules",
    "jail.policy.syscalls",
    "jail.protocol.launcher",
    "jail.protocol.spec",
)


class _Server:
    def __init__(self, requests: int, pid: int) -> None:
        self.requests, self.pid = requests, pid
        self.opener, self.identity = Opener(), identity()

    def stop(self, patience: float) -> None:
        """It exits when the last of its jails has closed."""
        os.close(self.requests)
        deadline = time.monotonic() + patience
        try:
            while not os.waitpid(self.pid, os.WNOHANG)[0] and time.monotonic() < deadline:
                time.sleep(0.0005)
        except ChildProcessError:
            return


_lock = _thread.allocate_lock()
_current: _Server | None = None


def identity() -> tuple[object, ...]:
    """What commands inherit from the fork server, and would from the caller with subprocess."""
    pid = os.getpid()
    niceness, cpus = os.getpriority(os.PRIO_PROCESS, pid), os.sched_getaffinity(pid)
    return os.geteuid(), os.getegid(), os.getgroups(), niceness, cpus


def _pair() -> tuple[int, int]:
    near, far = Channel.pair()
    return near.socket.detach(), far.socket.detach()


def start_by_fork() -> None:
    """For the command line alone, which has no threads yet and so can be forked."""
    global _current
    for module in _SHARED:
        __import__(module)
    near, far = _pair()
    try:
        pid = os.fork()
    except OSError:  # Left to `connect`, whose failure is reported properly.
        os.close(near)
    else:
        if pid == 0:
            from jail.server import boot

            boot.run(far)
        _current = _Server(near, pid)
    os.close(far)


def _start_afresh() -> _Server:
    """It has none of the caller's memory or environment."""
    from jail.linux.spawn import SessionSpawner
    from jail.plan import new_python

    argv = list(map(os.fsencode, new_python.command("jail.server.boot", "run(3)")))
    kept = ("LC_ALL", "LC_CTYPE", "LANG")  # To spell paths alike.
    env = {name: os.environ[name] for name in kept if name in os.environ}
    if libraries := new_python.library_path():
        env["LD_LIBRARY_PATH"] = libraries
    near, far = _pair()
    try:
        return _Server(near, SessionSpawner().spawn(argv[0], argv, env, {3: far}))
    except OSError:
        os.close(near)
        raise
    finally:
        os.close(far)


def connect() -> int:
    """A new descriptor for sending requests to a live server that has the caller's identity."""
    global _current
    with _lock:
        if _current:
            died = bool(poller(_current.requests, events=0).poll(0))
            if died or _current.identity != identity():
                stale, _current = _current, None
                stale.stop(1 if died else 0)
        _current = _current or _start_afresh()
        return os.dup(_current.requests)


@atexit.register
def stop(patience: float = 0.25) -> None:
    global _current
    server, _current = _current, None
    if server and server.opener.is_this_process:
        # When we exit, systemd starts the unit's next command, in a cgroup that the server
        # must have handed back by then.
        server.stop(5 if os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid()) else patience)


def _new_lock() -> None:
    global _lock
    _lock = _thread.allocate_lock()


os.register_at_fork(after_in_child=_new_lock)
