"""`python only_loopback.py COMMAND...` runs it with no network but loopback, and with real users.

Under bubblewrap, a user's subordinate ids are gone. Here the user and all but the last of those ids
stay what they are. The last is the namespace's root, and owns set-uid copies of newuidmap and
newgidmap, since the kernel ignores that bit on the host's. No process outlives the command.
"""

import fcntl
import os
import pwd
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

from jail.linux import namespaces as ns

IDS = 65535
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def prefix():
    """For a test that needs real users."""
    import pytest
    from support import need

    if os.getuid() == 0:
        pytest.skip("for an ordinary user")
    need(shutil.which("newuidmap") and _first("u") and _first("g"), "65536 subordinate ids")
    return [sys.executable, __file__]


def _first(kind):
    names = (pwd.getpwuid(os.getuid()).pw_name, str(os.getuid()))
    rows = (line.split(":") for line in Path(f"/etc/sub{kind}id").read_text().split())
    return next((int(first) for name, first, n in rows if name in names and int(n) > IDS), None)


def _enter(own, first):
    parent, (reader, writer) = os.getpid(), os.pipe()
    if not os.fork():
        os.close(writer)
        os.read(reader, 1)
        for kind in "ug":
            rows = (0, first[kind] + IDS, 1, own[kind], own[kind], 1, first[kind], first[kind], IDS)
            subprocess.run([f"new{kind}idmap", *map(str, (parent, *rows))], check=True)
        os._exit(0)
    ns.unshare(ns.NEWUSER | ns.NEWNS | ns.NEWNET)
    os.close(writer)
    assert os.wait()[1] == 0
    os.setgid(0)
    os.setuid(0)


def _furnish(name, own, first):
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    for directory, mode in (("/run", "755"), ("/dev/shm", "1777")):
        subprocess.run(["mount", "-ttmpfs", f"-omode={mode}", "none", directory], check=True)
    os.makedirs(runtime := f"/run/user/{own['u']}")
    os.chown(runtime, own["u"], own["g"])
    for kind in "ug":
        program, ranges = shutil.which(f"new{kind}idmap"), f"/etc/sub{kind}id"
        os.chmod(shutil.copy(program, "/run"), 0o4755)
        Path("/run", f"sub{kind}id").write_text(f"{name}:{first[kind]}:{IDS}\n")
        for path in (program, ranges):
            subprocess.run(["mount", "--bind", f"/run/{os.path.basename(path)}", path], check=True)


def main():
    name, own = pwd.getpwuid(os.getuid()).pw_name, {"u": os.getuid(), "g": os.getgid()}
    first = {kind: _first(kind) for kind in "ug"}
    _enter(own, first)
    _furnish(name, own, first)
    command = ["setpriv", "--pdeathsig=KILL", "unshare", "--pid", "--kill-child", "--mount-proc"]
    command += ["setpriv", f"--reuid={own['u']}", f"--regid={own['g']}", "--clear-groups"]
    command += ["--pdeathsig=KILL", "sh", "-c", '"$@"; exit $?', "init"]  # It reaps orphans.
    os.execvp(command[0], [*command, *sys.argv[1:]])


if __name__ == "__main__":
    main()
