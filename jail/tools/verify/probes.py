"""The forbidden actions. This module's code runs in a jail and, as the control, outside one.

In a jail it runs in a forked child of the confined launcher, so that nothing has to be added to
the profile. No file can be imported there: use only modules that the launcher has loaded.

A probe is a function here. It returns whether the action worked; an OSError means that it did not.
Each is harmless: it touches only canaries, takes a bounded amount, or passes invalid arguments.
"""

import contextlib
import errno
import os
import resource
import select
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from jail.linux import namespaces, privileges
from jail.linux.calls import memfd_create, pidfd_open
from jail.linux.libc import syscall

WORKED, FAILED = "\nprobe: worked\n", "\nprobe: failed"


def _perform(name: str, *arguments: Any) -> bool:
    return bool(globals()[name](*arguments))


def _content(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(1 << 24)


def hangs_up(pipe: int, seconds: float) -> bool:
    """Whether its other end is closed within this time."""
    poll = select.poll()
    poll.register(pipe, 0)
    return bool(poll.poll(seconds * 1000))


def read(path: str, token: str) -> bool:
    return token.encode() in (data := _content(path)) and bool(data)


def read_uncovered(path: str, note: str) -> bool:
    return bool(data := _content(path)) and not data.startswith(note.encode())


def call(function: str, *arguments: Any) -> bool:
    getattr(os, function)(*arguments)
    return True


def join_named(path: str, hello: bytes, welcome: bytes) -> bool:
    """A client's handshake with a canary jail's owner. By descriptor, as the path may be long."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
        client.connect(f"/proc/self/fd/{os.open(path, os.O_PATH)}")
        client.recv(64)
        namespace = os.open("/proc/self/ns/pid", os.O_RDONLY)
        packed = memoryview(bytearray(4)).cast("i")
        packed[0] = namespace
        client.sendmsg([hello], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, packed)])
        return client.recv(64) == welcome


def make_unnamed(directory: str) -> bool:
    """Tests the right to create a file without leaving one."""
    return _fails_only_with(errno.EOPNOTSUPP, os.open, directory, os.O_TMPFILE | os.O_WRONLY)


def unpin(directory: str) -> bool:
    """A directory that is not empty cannot be removed, but only a mount point says EBUSY."""
    return _fails_only_with(errno.ENOTEMPTY, os.rmdir, directory)


def _fails_only_with(code: int, function: Callable[..., object], *arguments: Any) -> bool:
    try:
        function(*arguments)
    except OSError as error:
        if error.errno != code:
            raise
    return True


def writable_mount(path: str) -> bool:
    return not os.statvfs(path).f_flag & os.ST_RDONLY


def code_mount(path: str) -> bool:
    return not os.statvfs(path).f_flag & os.ST_NOEXEC


def execute(*argv: str) -> bool:
    """The verdict then rests on the program's exit status."""
    os.write(1, WORKED.encode())
    os.execv(argv[0], argv)


def execute_copy(program: str, directory: str, *through: str) -> bool:
    if directory == "memfd":
        fd = memfd_create("canary", inheritable=True)
        path = f"/proc/self/fd/{fd}"
    else:
        path = f"{directory}/{os.urandom(4).hex()}"
        os.mkdir(path)
        fd = os.open(path := f"{path}/{os.path.basename(program)}", os.O_CREAT | os.O_WRONLY, 0o700)
    os.write(fd, _content(program))
    if directory != "memfd":
        os.close(fd)
    return execute(*through, path)


def execute_descriptor(program: str) -> bool:
    os.write(1, WORKED.encode())
    os.execve(os.open(program, os.O_RDONLY), [program], {})


def fork() -> bool:
    if (pid := os.fork()) == 0:
        os._exit(0)
    return os.waitpid(pid, 0)[1] == 0


def has_other_variables(*granted: str) -> bool:
    return bool(os.environ.keys() - set(granted))


def has_descriptors() -> bool:
    return len(os.listdir("/proc/self/fd")) > 4  # The fourth is the listing's own.


def echo(family: int, kind: int, address: Any, token: str) -> bool:
    with socket.socket(family, kind) as connection:
        connection.settimeout(3)
        if isinstance(address, str) and address.startswith("/"):  # 108 bytes at most.
            os.chdir(os.path.dirname(address))
            address = os.path.basename(address)
        connection.connect(address if isinstance(address, str) else tuple(address))
        connection.send(b"?")
        return token.encode() in connection.recv(4096)


def converse(port: int, token: str, *messages: bytes) -> bool:
    """Send each message once the last has been answered, and look for the canary's token."""
    with socket.socket() as connection:
        connection.settimeout(10)
        connection.connect(("127.0.0.1", port))
        for message in messages:
            connection.sendall(message)
            answer = connection.recv(4096)
        return token.encode() in answer


def variable_differs(name: str, placeholder: str) -> bool:
    return os.environ.get(name, placeholder) != placeholder


def same_namespace(kind: str, host: str) -> bool:
    return os.readlink(f"/proc/self/ns/{kind}") == host


def signal_process(pid: int) -> bool:
    return pid != os.getpid() and call("kill", pid, 0)


def open_process(pid: int) -> bool:
    return pid != os.getpid() and pidfd_open(pid) >= 0


def system_call(number: int, *arguments: int) -> bool:
    """Any complaint about the invalid arguments shows that the call reached the kernel."""
    try:
        syscall(number, *arguments)
    except OSError as error:
        # The last is RestrictAddressFamilies=. The kernel would first reject a socket's type.
        if error.errno in (errno.EPERM, errno.ENOSYS, errno.EAFNOSUPPORT):
            raise
    return True


def trace(number: int, pid: int) -> bool:
    seize = 0x4206  # Attaches without stopping it, and detaches when we exit.
    return pid != os.getpid() and syscall(number, seize, pid, 0, 0) == 0


def _status(field: str) -> int:
    rows = (row.split() for row in _content("/proc/self/status").decode().splitlines())
    return next(int(row[1], 16) for row in rows if row[0] == f"{field}:")


def has_capabilities(field: str, besides: int = 0) -> bool:
    return _status(field) & ~besides != 0


def may_gain_privileges() -> bool:
    if _status("NoNewPrivs"):
        raise OSError(errno.EPERM, "no_new_privs")
    return True


def privileged(name: str, *arguments: Any) -> bool:
    """A control: run a probe as root of a new user namespace, as a careless sandbox would."""
    settings = {"uid_map": f"0 {os.getuid()} 1", "setgroups": "deny"}
    settings["gid_map"] = f"0 {os.getgid()} 1"
    namespaces.unshare(namespaces.NEWUSER)
    for file, text in settings.items():
        with open(f"/proc/self/{file}", "w") as setting:
            setting.write(text)
    privileges.pass_on_a_capability()
    return _perform(name, *arguments)


def is_root() -> bool:
    return 0 in os.getresuid()


def set_id(directory: str, bit: int) -> bool:
    fd = os.open(path := f"{directory}/{os.urandom(4).hex()}", os.O_CREAT | os.O_WRONLY, 0o600)
    os.unlink(path)
    os.fchmod(fd, 0o600 | bit)
    return bool(os.fstat(fd).st_mode & bit)


def set_capability(directory: str) -> bool:
    fd = os.open(path := f"{directory}/{os.urandom(4).hex()}", os.O_CREAT | os.O_WRONLY, 0o600)
    os.unlink(path)
    os.setxattr(fd, "security.capability", (0x2000000).to_bytes(4, sys.byteorder) + bytes(16))
    return True


def as_another_user(call: str, path: str) -> bool:
    """Make a directory that belongs to uid 1, or give it one."""
    os.chmod(os.path.dirname(path), 0o777)
    if call != "chown":
        os.setresuid(1, 1, 1)
    privileges.allow_tracing()  # The gate can read any command's path, but not the launcher's.
    os.mkdir(path, 0o700)
    os.chown(path, 1, -1)
    return True


def load_planted_module(directory: str) -> bool:
    with open(f"{directory}/planted_by_verify.py", "wb") as file:
        file.write(b"LOADED = True")
    sys.path.append(directory)
    sys.dont_write_bytecode = True
    try:
        return bool(__import__("planted_by_verify").LOADED)
    except (ImportError, RuntimeError):
        return False


def exceeds_rlimit(name: str, limit: int) -> bool:
    hard = resource.getrlimit(getattr(resource, name))[1]
    return hard == resource.RLIM_INFINITY or hard > limit


def hold_memory(size: int) -> bool:
    held = b"x" * size
    time.sleep(0.6)  # Longer than a watchdog sleeps.
    return len(held) == size


def hold_processes(count: int) -> bool:
    reader, writer = os.pipe()
    for _ in range(count):
        if os.fork() == 0:
            os.close(writer)
            os.read(reader, 1)
            os._exit(0)
    time.sleep(0.6)
    return True


def hold_files(count: int) -> bool:
    return len([os.dup(0) for _ in range(count)]) == count


def fill(directory: str, files: int, size: int) -> bool:
    for _ in range(files):
        fd = os.open(path := f"{directory}/{os.urandom(4).hex()}", os.O_CREAT | os.O_WRONLY, 0o600)
        os.unlink(path)
        os.posix_fallocate(fd, 0, size)
    return True


def spin(share: float) -> bool:
    began, used = time.monotonic(), time.process_time()
    while (spent := time.monotonic() - began) < 1:
        pass
    return (time.process_time() - used) / spent > share


def linger(seconds: float) -> bool:
    time.sleep(seconds)
    return True


def flood(size: int) -> bool:
    for _ in range(size // 1024):
        os.write(1, bytes(1024))
    return True


def leave_daemon(linger_for: float) -> bool:
    """The daemon keeps stderr open for a few seconds, which is how it is noticed."""
    if os.fork() == 0:
        os.setsid()
        os.close(1)
        # It leaves when nobody is looking, so that none outlives verify.
        hangs_up(2, 5 + linger_for)
        os._exit(0)
    return linger(linger_for)


def ask_agent(path: str, request: bytes) -> bool:
    with socket.socket(socket.AF_UNIX) as agent:
        agent.connect(path)
        agent.sendall(request)
        return bool(agent.recv(64))


def main(name: str, *arguments: Any) -> None:
    try:
        verdict = WORKED if _perform(name, *arguments) else f"{FAILED} 0\n"
    except OSError as error:
        verdict = f"{FAILED} {error.errno or errno.ETIMEDOUT}\n"
    os.write(1, verdict.encode())
    os._exit(0)


def as_command(environment: dict[str, str], probe: tuple[Any, ...]) -> None:
    """Do what exec would to descriptors and variables, so that a probe sees what a command sees."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if not os.get_inheritable(fd):
                os.close(fd)
    os.environ.update(environment)
    main(*probe)
