"""What every jail has: system directories and private directories."""

from collections.abc import Iterator

from jail.errors import ProfileError
from jail.plan.draft import Draft
from jail.plan.host import Account, Host
from jail.plan.rules import Access, Rank, Rule, within
from jail.policy.profile import Profile
from jail.protocol.spec import Step, StepKind

# Not the host's home path. Landlock rights add up along a path, so a writable home above the
# workspace would undo the second wall around a read-only one.
HOME = "/home/jail"
HOSTNAME = "jail"
HOSTS = f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n"
RESOLVER = "nameserver 127.0.0.53\n"  # The jail's own.
# All that jail sets itself.
VARIABLES = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "TMPDIR", "RUSTUP_HOME")
DEFAULT_PATH = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/local/sbin", "/usr/sbin", "/sbin")
DIRECTORIES = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store", "/gnu/store")

_HOST_PROC = "cmdline keys"
_HOST_PROC_FOR_ROOT = "timer_list kpageflags kpagecount kpagecgroup vmallocinfo slabinfo"
_CPU_DESCRIPTIONS = "/sys/devices/system/cpu"
_DEVICES = "null zero full random urandom tty ptmx pts"


def add_directories(draft: Draft) -> list[str]:
    """Grant the system directories and return their real paths, which bubblewrap mounts."""
    found = [entry for path in DIRECTORIES if (entry := draft.host.resolve(path)).is_dir]
    for entry in found:
        draft.grant(entry, Access.READ, "system directory", Rank.SYSTEM)
    if draft.host.resolve("/usr/local").links:  # Silverblue has it in /var.
        draft.offer("/usr/local", "system directory")
    paths = {entry.path for entry in found}
    return sorted(p for p in paths if not any(p.startswith(other + "/") for other in paths))


def workspace_path(profile: Profile, default: str, system_dirs: list[str]) -> str:
    """Where the jail has its workspace."""
    target = profile.mount_at
    taken = (*system_dirs, *DIRECTORIES, "/proc", "/dev", "/etc", HOME)
    if target and any(within(target, path) or within(path, target) for path in taken):
        raise ProfileError(f"workspace.mount_at: {target} collides with a system directory")
    return target or default


def add_cpus(draft: Draft) -> None:
    """For lscpu, and for libraries that size their work by cores and caches."""
    draft.offer(_CPU_DESCRIPTIONS, "describes the CPUs")


def add_profile_files(draft: Draft, files: tuple[tuple[str, str], ...]) -> None:
    """`files.etc`. Call after all else that jail puts into /etc."""
    for name, text in files:
        path = f"/etc/{name}"
        granted = (rule.path for rule in draft.rules_in_place if rule.from_host)
        for other in (*draft.files, *draft.links, *granted):
            if within(path, other) or within(other, path):
                raise ProfileError(f"files.etc: {name} collides with the jail's {other}")
        draft.files[path] = text


def add_private(draft: Draft, home: str) -> None:
    for path in ("/tmp", "/var/tmp", "/dev/shm", HOME):
        why = "private to the jail"
        if path == HOME and home != "private":
            why = f'files.home = "{home}", which lasts'
        draft.rules.append(Rule(path, Access.PRIVATE, why, Rank.SYSTEM))
    draft.rules.append(Rule("/proc", Access.READ, "the jail's own processes", Rank.SYSTEM))
    for name in _DEVICES.split():
        draft.rules.append(Rule(f"/dev/{name}", Access.DEVICE, "standard device", Rank.SYSTEM))


def proc_masks(host: Host, account: Account) -> Iterator[Step]:
    """Blank the files of /proc that describe the host. Most can be read only by root."""
    names = _HOST_PROC.split()
    if account.uid == 0:
        names += _HOST_PROC_FOR_ROOT.split()
    for name in names:
        if host.resolve(f"/proc/{name}").is_file:
            yield Step(StepKind.BLANK, f"/proc/{name}")
