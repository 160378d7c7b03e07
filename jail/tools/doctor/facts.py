"""Finding out what this host can enforce, by trying it. Nothing on the host is changed."""

import contextlib
import os
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from subprocess import PIPE
from typing import NamedTuple

import jail
from jail import diagnosis
from jail.errors import JailError
from jail.features.images import subordinate
from jail.features.images.storage import rights
from jail.features.limits.server import advice
from jail.linux import landlock, proc
from jail.owner import plans
from jail.plan import programs
from jail.plan.rules import within
from jail.policy import options
from jail.policy.profile import Profile
from jail.tools.doctor import apparmor

# It has an allowlist and every limit, so that each wall has something to enforce.
_TRIAL = Profile(name="doctor", workspace_mode="none", allow_exec=("true",))
_MOUNT_OVERLAY = """
import os, sys
sys.path.append(sys.argv[1])
from jail.linux import mounts, namespaces
user, mnt = (os.open(f"/proc/{sys.argv[3]}/ns/{name}", os.O_RDONLY) for name in ("user", "mnt"))
namespaces.setns(user, namespaces.NEWUSER)
namespaces.setns(mnt, namespaces.NEWNS)
layers = {name: f"{sys.argv[2]}/{name}" for name in ("lowerdir", "upperdir", "workdir")}
for path in layers.values():
    os.mkdir(path)
mounts.fsmount("overlay", userxattr=None, **layers)
"""


class Facts(NamedTuple):
    """None stands for what could not be tried."""

    kernel: str
    bwrap: str | None
    bwrap_version: str
    bwrap_is_setuid: bool
    user_namespaces: bool | None
    libseccomp: str | None
    listener: bool | None
    landlock_abi: int
    overlay: bool | None
    gateway: bool | None
    enforced: dict[str, str]  # In a real jail. Empty if none could be started.
    failure: str  # Why not.
    causes: list[str]
    apparmor_fix: str
    cgroup_fix: str
    no_users: subordinate.Lack | None  # Why root on an image would be the only user.


def examine() -> Facts:
    bwrap, enforced, failure = _try_a_jail()
    version = bwrap and _output([bwrap, "--version"])
    namespaces = bool(enforced) or (_makes_user_namespace(bwrap) if bwrap else None)
    return Facts(
        kernel=os.uname().release,
        bwrap=bwrap,
        bwrap_version=(version or "").removeprefix("bubblewrap").strip(),
        bwrap_is_setuid=bool(bwrap and os.stat(bwrap).st_mode & stat.S_ISUID),
        user_namespaces=namespaces,
        libseccomp=_libseccomp(),
        listener=_can_listen() if enforced else None,
        landlock_abi=landlock.abi(),
        overlay=_mounts_overlay(bwrap) if bwrap and enforced else None,
        gateway=_has_gateway() if enforced else None,
        enforced=enforced,
        failure=failure,
        causes=diagnosis.causes(),
        apparmor_fix=apparmor.fix(bwrap) if bwrap and not namespaces else "",
        cgroup_fix=advice.cgroup_fix(os.getuid()),
        no_users=_why_no_users() if enforced else None,
    )


def _workspace() -> str:
    """As in any run, a bubblewrap below the current directory is not trusted."""
    return "/" if within("/usr/bin", os.getcwd()) else "."


def _try_a_jail() -> tuple[str | None, dict[str, str], str]:
    """The bubblewrap that jail would use, what a jail enforced, and why there was none."""
    here, bwrap = _workspace(), None
    try:
        bwrap = plans.current(options.request(_TRIAL, here, {})).spec.bwrap[0]
        return bwrap, dict(jail.run(["true"], _TRIAL, here, check=True).enforced), ""
    except JailError as error:
        return bwrap, {}, str(error).partition("\n")[0]


def _has_gateway() -> bool | None:
    """A listed address has it set up at the launch. Nothing connects there."""
    with contextlib.suppress(JailError):
        tried = jail.run(["true"], _TRIAL, _workspace(), allow_host=["127.0.0.1:9"])
        return "gateway" in tried.enforced
    return None


def _why_no_users() -> subordinate.Lack | None:
    found = subordinate.find(programs.outside_a_plan())
    if isinstance(found, subordinate.Lack):
        return found
    try:
        with rights.as_root() as root:
            failure = root.run("true").stderr.decode(errors="replace").strip()
    except (JailError, OSError) as error:
        failure = str(error)
    fix = "newuidmap must be set-uid root, and nsenter installed"
    return subordinate.Lack(failure.partition("\n")[0], fix) if failure else None


def _output(command: list[str]) -> str | None:
    """What a command printed, or None if it failed."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env={}, timeout=10, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace")


def _in_namespace(bwrap: str) -> list[str]:
    """Through bubblewrap, because AppArmor may allow user namespaces to it alone."""
    return [bwrap, "--unshare-user", "--die-with-parent", "--dev-bind", "/", "/"]


def _makes_user_namespace(bwrap: str) -> bool:
    return _output([*_in_namespace(bwrap), bwrap, "--version"]) is not None


def _mounts_overlay(bwrap: str) -> bool | None:
    """From outside, as the launcher does: AppArmor may deny capabilities to bubblewrap's child."""
    source = os.path.dirname(os.path.dirname(os.path.abspath(jail.__file__)))
    try:
        with tempfile.TemporaryDirectory(prefix="jail-doctor.") as temporary:
            command = [*_in_namespace(bwrap), "--uid", "0", "--gid", "0", "--tmpfs", temporary]
            command += ["/bin/sh", "-c", "echo $$; read line"]
            with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, env={}, text=True) as holder:
                assert holder.stdout
                if not (pid := holder.stdout.readline().strip()):
                    return None
                python = [sys.executable, "-IBS", "-c", _MOUNT_OVERLAY, source, temporary, pid]
                return _output(python) is not None
    except OSError:  # There is no temporary directory.
        return None


@contextlib.contextmanager
def _system_path() -> Iterator[None]:
    """When ldconfig does not know a library, pyseccomp's import runs gcc and ld from PATH."""
    given = os.environ.pop("PATH", None)
    try:
        yield
    finally:
        if given is not None:
            os.environ["PATH"] = given


def _libseccomp() -> str | None:
    try:
        with _system_path():
            from jail.linux import bpf

        bpf.compile_filter([("getpid", "notify", ())])
    except Exception:  # pyseccomp raises several kinds, by what is missing or too old.
        return None
    mapped = proc.text("/proc/self/maps").partition("/libseccomp.so.")[2]
    return mapped.partition("\n")[0] or "present"


def _can_listen() -> bool:
    with _system_path():
        from jail.server import filter

    return filter.can_listen()
