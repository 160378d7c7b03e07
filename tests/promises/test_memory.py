"""Promise 10: the watchdog counts memory as a cgroup does. Both meet the same workloads."""

import json
import os
import subprocess
import sys

import pytest
from support import PYTHON, without_cgroups

LIMIT, FITS, TOO_MUCH = 96, 60, 160  # In MB. Twice what fits is too much.
PRELUDE = f"""
import ctypes, mmap, os, socket, time
libc, MB, FITS, TOO_MUCH = ctypes.CDLL(None), 1 << 20, {FITS}, {TOO_MUCH}
libc.shmat.restype = ctypes.c_void_p
def fill(file, size):
    for _ in range(size): file.write(b"x" * MB)
    return file
def memfd(size):
    return fill(open(os.memfd_create("held"), "r+b", buffering=0), size)
def touch(file):
    view = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    view[::4096]
    return view
def segment(size):
    address = libc.shmat(libc.shmget(0, size * MB, 0o600), None, 0)
    ctypes.memset(address, 1, size * MB)
    return ctypes.c_void_p(address)
def forks(count):
    for _ in range(count):
        if os.fork() == 0: time.sleep(20); os._exit(0)
def out_of_sight(hide):
    for _ in range(4):
        with memfd(TOO_MUCH // 4) as file: time.sleep(0.3); yield hide(file)
"""
LIVES = {
    "forks": "data = b'x' * (FITS * MB); forks(4)",
    "SharedMemory": "from multiprocessing.shared_memory import SharedMemory\n"
    "block = SharedMemory(create=True, size=FITS * MB); block.buf[::4096] = b'x' * FITS * 256",
    "mapped memfd": "view = touch(memfd(FITS)); forks(2)",
    "attached segment": "segment(FITS); forks(2)",
    "shared mapping": "view = fill(mmap.mmap(-1, FITS * MB), FITS); forks(2); view[::4096]",
    "memfds in turn": "for _ in range(3):\n with memfd(FITS): time.sleep(0.1)",
    "spawning": "data = b'x' * (FITS * MB)\n"
    "for _ in range(50): os.waitpid(os.posix_spawn('/bin/true', ['true'], {}), 0)",
}
DIES = {
    "forks that write": "data = bytearray(FITS * MB); os.fork(); data[::4096] = b'x' * FITS * 256",
    "memfd": "file = memfd(TOO_MUCH)",
    "shared mapping": "view = fill(mmap.mmap(-1, TOO_MUCH * MB), TOO_MUCH)",
    "detached segments": "for _ in range(8): libc.shmdt(segment(TOO_MUCH // 8))",
    "semaphores": "for _ in range(TOO_MUCH // 2): libc.semget(0, 32000, 0o600)",
    "memfds in flight": "a, b = socket.socketpair()\n"
    "list(out_of_sight(lambda file: socket.send_fds(a, [b'.'], [file.fileno()])))",
    "non-dumpable": "libc.prctl(4, 0); data = b'x' * (TOO_MUCH * MB)",
    "non-dumpable holder": "file = memfd(FITS); time.sleep(0.3); libc.prctl(4, 0)\n"
    "data = b'x' * (FITS * MB)",
    "page tables": "view = mmap.mmap(-1, TOO_MUCH * MB * 512, mmap.MAP_PRIVATE, mmap.PROT_READ)\n"
    "view.madvise(mmap.MADV_NOHUGEPAGE); view[:: 2 * MB]",
}


# `slow` spares the runs as an ordinary user, who has no cgroup. Root and the guests run both.
@pytest.fixture(params=[pytest.param("host", marks=pytest.mark.slow), "no-cgroups"])
def under(request):
    return without_cgroups() if request.param == "no-cgroups" else []


@pytest.fixture
def run(cli, under):
    def run(code, linger):
        code = f"{PRELUDE}\n{code}\ntime.sleep({linger})"
        options = ("--json", "-p", "dev", "--memory", f"{LIMIT}M")
        result = json.loads(cli("run", *options, PYTHON, "-Ic", code, under=under).stdout)
        if under:
            assert result["enforced"]["memory"] == "watchdog"
        elif os.environ.get("TEST_GUEST") in ("login", "service"):
            assert result["enforced"]["memory"] == "cgroup2"
        return result

    return run


@pytest.mark.parametrize("name", LIVES)
def test_what_is_shared_counts_once(run, name):
    result = run(LIVES[name], linger=0.3)
    assert (result["status"], result["exit_code"]) == ("exited", 0), result["stderr"]
    assert FITS << 20 <= result["peak_memory"] < LIMIT << 20


@pytest.mark.parametrize("name", DIES)
def test_what_is_held_counts_wherever_it_is(run, name):
    result = run(DIES[name], linger=5)
    assert result["status"] == "memory", result["stderr"]


def test_a_mapped_file_does_not_count(run, ws):
    (ws / "large").write_bytes(bytes(TOO_MUCH << 20))
    result = run("view = touch(open('large', 'rb'))", linger=0.3)
    (ws / "large").unlink()
    assert (result["status"], result["exit_code"]) == ("exited", 0), result["stderr"]


def test_usage_has_the_same_count(under):
    holder = PRELUDE + "view = touch(memfd(30)); libc.shmdt(segment(30)); forks(3)"
    caller = f"""
import jail
with jail.Jail("dev") as opened:
    opened.run([{PYTHON!r}, "-Ic", {holder + "; os.fork() or time.sleep(20)"!r}], check=True)
    print(opened.usage().memory >> 20)
"""
    assert 60 <= int(subprocess.check_output([*under, sys.executable, "-c", caller])) < 85
