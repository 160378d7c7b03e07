"""Promise 5: the syscall filter. Arguments are invalid, so a call that got through does nothing."""

import errno
import json
import os
import signal
import subprocess
import sys

import pyseccomp
import pytest
from support import PYTHON, py

import jail
from jail.policy.syscalls import groups

CALL = """
import ctypes, json
libc = ctypes.CDLL(None, use_errno=True)
def call(*words):
    failed = libc.syscall(*map(ctypes.c_long, words)) < 0
    return ctypes.get_errno() if failed else 0
print(json.dumps([call(*words) for words in %r]))
"""


def number(name):
    return pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name)


def errors(calls, profile="dev"):
    result = py(CALL % [[number(name), *rest] for name, *rest in calls], profile)
    return json.loads(result.stdout), result


def unjailed(calls):
    code = CALL % [[number(name), *rest] for name, *rest in calls]
    return json.loads(subprocess.check_output([PYTHON, "-c", code]))


def test_every_listed_refusal_is_eperm_and_named():
    names = sorted(name for name in groups()["refuse"] if number(name) >= 0)
    found, result = errors([(name, -1, -1, -1, -1, -1) for name in names])
    assert set(found) == {errno.EPERM}
    assert {denial.target for denial in result.denials if denial.kind == "syscall"} == set(names)


def test_a_refused_call_works_once_allowed(profile):
    calls = [("process_vm_readv", 0, 0, 0, 0, 0, -1), ("vmsplice", -1, 0, 0, -1)]
    assert errors(calls)[0] == [errno.EPERM] * 2
    allowed = profile('[syscalls]\nallow = ["process_vm_readv", "vmsplice"]')
    assert errors(calls, allowed)[0] == unjailed(calls) == [errno.EINVAL] * 2


def test_an_allowed_call_can_be_denied(profile):
    denied = jail.run(["uname"], profile('[syscalls]\ndeny = ["uname", "kill"]'))
    assert denied.exit_code == 1 and denied.denials[0].target == "uname"
    assert jail.run(["uname"], "dev").stdout == b"Linux\n"


def test_only_harmless_personalities_exist():
    calls = [("personality", 0x400000), ("personality", 0x40000), ("personality", 0xFFFFFFFF)]
    assert errors(calls)[0] == [errno.ENOSYS, 0, 0] and unjailed(calls) == [0, 0, 0]


def test_uncheckable_calls_are_absent():
    calls = [("clone3", 0, 0), ("openat2", -1, 0, 0, 0)]
    assert errors(calls)[0] == [errno.ENOSYS] * 2
    assert errno.ENOSYS not in unjailed(calls)


HIGH = 1 << 32  # The kernel ignores these bits of an int.
SIGHAND = 0x800  # Invalid without CLONE_VM, so no process is made.


@pytest.mark.parametrize(
    ("refused", "twin"),
    [
        *[
            (("clone", flag | SIGHAND), ("clone", SIGHAND))
            for flag in (0x20000, *(0x2000000 << shift for shift in range(6)))
        ],
        (("ioctl", -1, 0x5412), ("ioctl", -1, 0x5413)),
        (("ioctl", -1, 0x541C), ("ioctl", -1, 0x541B)),
        (("ioctl", -1, HIGH | 0x5412), ("ioctl", -1, HIGH | 0x5413)),
        *[(("socket", family, -1), ("socket", 2, -1)) for family in (17, 38, 40, HIGH | 40)],
        (("socket", 16, -1, 12), ("socket", 16, -1, 0)),
        (("socket", HIGH | 16, -1, HIGH | 12), ("socket", HIGH | 16, -1, HIGH)),
        *[(("fcntl", -1, request), ("fcntl", -1, 1025)) for request in (1024, 1040, HIGH | 1024)],
        (("fchmod", -1, 0o4755), ("fchmod", -1, 0o1755)),
        (("fchmodat", -1, 0, 0o2755), ("fchmodat", -1, 0, 0o755)),
        (("mknodat", -1, 0, 0o104755), ("mknodat", -1, 0, 0o100755)),
        (("openat", -1, 0, os.O_CREAT, 0o4755), ("openat", -1, 0, os.O_CREAT, 0o755)),
        (("openat", -1, 0, os.O_TMPFILE | 2, 0o2755), ("openat", -1, 0, 0, 0o2755)),
        (("seccomp", 1, 8, 0), ("seccomp", 1, 0, 0)),
    ],
)
def test_dangerous_arguments_are_refused(refused, twin):
    found, result = errors([refused, twin])
    assert found[0] == errno.EPERM
    assert [denial.target for denial in result.denials if denial.kind == "syscall"] == [refused[0]]
    assert found[1] == unjailed([twin])[0] != errno.EPERM


def test_fchmodat2_with_a_set_id_bit_sends_libc_to_the_older_calls():
    """Only those get the gate's help, and glibc's lchmod tries them only after ENOSYS."""
    found, result = errors([("fchmodat2", -1, 0, mode, 0) for mode in (0o2755, 0o4755, 0o755)])
    plain = unjailed([("fchmodat2", -1, 0, 0o755, 0)])
    assert found == [errno.ENOSYS, errno.ENOSYS, *plain] and not result.denials


def test_a_foreign_abi_is_killed():
    x32_getpid = 0x40000000 | 39
    result = py(CALL % [[x32_getpid]])
    if os.uname().machine == "x86_64":
        assert result.exit_code == 128 + signal.SIGSYS
    else:
        assert json.loads(result.stdout) == [errno.ENOSYS]


HOLD_THE_LISTENER = """
import os, sys
from jail.linux import privileges, seccomp
privileges.forbid_new_privileges()
listener = seccomp.load(seccomp.ALLOW_ALL, seccomp.NEW_LISTENER)
if (pid := os.fork()) == 0:
    os.execv(sys.argv[1], sys.argv[1:])
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""


def test_the_filter_holds_where_a_container_manager_has_the_listener(cli):
    under = [sys.executable, "-c", HOLD_THE_LISTENER]
    script = ["--allow-exec", "sh", "sh", "-c", "echo ran; cat /dev/null && echo forked"]
    assert cli("run", *script, under=under).stdout == "ran\n"
    assert cli("run", "-p", "review", *script, under=under).stdout == "ran\nforked\n"
    os.mkdir("d")
    rename = [PYTHON, "-c", "import os; os.rename('d', 'e')"]
    unhelped = cli("run", "-p", "dev", "--stage", *rename, under=under)
    assert unhelped.returncode != 0 and "holds the one seccomp listener" in unhelped.stderr
