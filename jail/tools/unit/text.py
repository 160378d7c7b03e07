"""The text of a systemd unit that runs one jailed command. Does no I/O.

docs/machines.md says why the hardening directives that are missing here are missing.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jail.errors import ProfileError
from jail.features.loopback import addresses
from jail.policy.profile import Profile

# Stands for a template's instance name. No argument or path can hold a NUL.
INSTANCE = "\0"

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}@?")
_USER = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,30}")
_PLAIN = re.compile(r"[A-Za-z0-9_@+=,./\0-]+")
_HOME = re.compile(r"(/home|/run/user)/[^/]+|/root(?=/|$)")
_TEMPORARY = re.compile(r"(/var)?/tmp(/[^/]+|$)")
# Beyond @system-service: what builds a jail, then what a jail allows its commands.
_SYSCALLS = (
    "@system-service @mount sethostname seccomp",
    "landlock_create_ruleset landlock_add_rule landlock_restrict_self",
    "mincore pkey_alloc pkey_free pkey_mprotect",
)
# The address filter also binds the connections within the jail.
_WITHIN_THE_JAIL = " ".join(("localhost", *addresses.OWN))
_NO_NETWORK = ("PrivateNetwork=yes", "IPAddressDeny=any", f"IPAddressAllow={_WITHIN_THE_JAIL}")
_HARDENING = """\
NoNewPrivileges=yes
CapabilityBoundingSet=
PrivateUsers=yes
PrivateMounts=yes
PrivateIPC=yes
ProtectProc=invisible
ProtectClock=yes
ProtectKernelModules=yes
LockPersonality=yes
RestrictRealtime=yes
RestrictNamespaces=user mnt pid net ipc uts cgroup
RestrictAddressFamilies=AF_UNIX AF_NETLINK AF_INET AF_INET6
SystemCallArchitectures=native
SystemCallErrorNumber=EPERM"""


# newuidmap is set-uid, and needs these capabilities. Before systemd 255, each filter above
# implies NoNewPrivileges=yes.
_HARDENING_WITH_USERS = """\
CapabilityBoundingSet=CAP_SETUID CAP_SETGID CAP_DAC_OVERRIDE CAP_SYS_ADMIN
PrivateMounts=yes
PrivateIPC=yes"""


class Service(NamedTuple):
    name: str  # Ends in @ for a template.
    user: str
    jail: tuple[str, ...]  # The words that start jail itself.
    options: tuple[str, ...]
    command: tuple[str, ...]
    profile: Profile
    readable: tuple[str, ...]  # Host paths that it must be able to see.
    writable: tuple[str, ...]


def checked_name(name: str) -> str:
    name = name.removesuffix(".service")
    if not _NAME.fullmatch(name):
        rule = "letters, digits and _.- with a final @ for a template"
        raise ProfileError(f"--name: {name!r} is not a unit's name: use {rule}")
    return name


def checked_user(user: str) -> str:
    if not _USER.fullmatch(user):
        raise ProfileError(f"--user: {user!r} is not a name that systemd accepts")
    if user == "root" or not user.strip("0"):
        raise ProfileError("--user: a hardened unit cannot run as root; name an ordinary account")
    return user


def _character(character: str) -> str:
    if character in '\\"':
        return "\\" + character
    if character.isprintable() or character == INSTANCE:
        return character
    try:
        return "".join(f"\\x{byte:02x}" for byte in character.encode())
    except UnicodeEncodeError:  # systemd would run it, but could no longer report on the unit.
        raise ProfileError("a unit cannot hold an argument that is not UTF-8") from None


def _quoted(text: str) -> str:
    word = text if _PLAIN.fullmatch(text) else f'"{"".join(map(_character, text))}"'
    return word.replace("%", "%%").replace(INSTANCE, "%i")


def command_line(words: Iterable[str]) -> str:
    """Words that systemd passes on as they are: see systemd.service(5), "Command lines"."""
    program, *arguments = words
    if re.search(r"""["'\\$]""", program) or not program.isprintable():
        raise ProfileError(f"systemd cannot start {program!r}; install jail at a plainer path")
    return " ".join(_quoted(word.replace("$", "$$")) for word in (program, *arguments))


def _path(path: str) -> str:
    """Settings that hold paths know quotes, but neither variables nor \\x escapes."""
    if not path.replace(INSTANCE, "").isprintable():
        raise ProfileError(f"a unit cannot name the path {path!r}; rename it")
    return _quoted(path)


def _can_bind(paths: list[str]) -> bool:
    """systemd 257 fails to start a unit whose bind mounts have odd characters in their names."""
    return all(map(_PLAIN.fullmatch, paths))


def _files(service: Service) -> Iterator[str]:
    used = (*service.readable, *service.writable)
    homes = sorted({match[0] for match in map(_HOME.match, used) if match})
    temporary = sorted({match[0] for match in map(_TEMPORARY.match, used) if match})
    yield "ProtectSystem=strict"
    if _can_bind(homes):
        yield "ProtectHome=" + ("tmpfs" if homes else "yes")
        yield from (f"BindReadOnlyPaths={_path(path)}" for path in homes)
    else:
        yield "ProtectHome=read-only"
    if {"/tmp", "/var/tmp"} & {*temporary} or not _can_bind(temporary):
        yield "ReadWritePaths=/tmp /var/tmp"
    else:
        yield "PrivateTmp=yes"
        written = {match[0] for match in map(_TEMPORARY.match, service.writable) if match}
        for path in temporary:
            yield f"{'BindPaths' if path in written else 'BindReadOnlyPaths'}={_path(path)}"
    yield from (f"ReadWritePaths={_path(path)}" for path in service.writable)
    yield "DevicePolicy=closed" if service.profile.has_root else "PrivateDevices=yes"
    for device in map(_path, service.profile.devices):
        yield from (f"BindPaths={device}", f"DeviceAllow={device} rw")


def image_archive(image: str) -> str:
    return f"/var/lib/jail-images/{re.sub('[^A-Za-z0-9_.-]', '_', image)}.tar"


def _image(service: Service) -> Iterator[str]:
    """The service has a state directory of its own, and so its own images."""
    if (image := service.profile.image) is None:
        return
    if service.profile.has_root:
        yield "# For the image's other users, give the account subordinate ids: see `jail doctor`."
    yield "# Put the image there with `jail images export`. Importing it again stores nothing."
    words = ("images", "import", image_archive(image), "--name", image, "--quiet")
    yield "ExecStartPre=" + command_line((*service.jail, *words))


def text(service: Service) -> str:
    stem, is_template = service.name.removesuffix("@"), service.name.endswith("@")
    online = ["Wants=network-online.target", "After=network-online.target"]
    syscalls = filter(None, (*_SYSCALLS, " ".join(service.profile.allow_syscalls)))
    filters = [f"SystemCallFilter={names}" for names in syscalls]
    run = (*service.jail, "run", *service.options, "--", *service.command)
    lines = [
        f"# Made by `jail unit`. Install as /etc/systemd/system/{service.name}.service",
        "[Unit]",
        f"Description={stem}{' %i' if is_template else ''} in a jail",
        *(online if service.profile.has_network else ()),
        "",
        "[Service]",
        "Type=exec",
        f"# If it is missing: useradd --system --user-group {service.user}",
        f"User={service.user}",
        "# Values for `--env NAME` go in this file, which only root should be able to read.",
        f"EnvironmentFile=-/etc/jail/{stem}.env",
        *([f"EnvironmentFile=-/etc/jail/{stem}@%i.env"] if is_template else ()),
        f"StateDirectory=jail-{stem.removeprefix('jail-')}{'/%i' if is_template else ''}",
        "StateDirectoryMode=0700",
        "UMask=0077",
        *_image(service),
        "ExecStartPre=" + command_line((*service.jail, "verify", *service.options)),
        "ExecStart=" + command_line(run),
        "TimeoutStartSec=5min",
        "Restart=on-failure",
        "RestartSec=5",
        "",
        "# jail makes a cgroup for each jail, and itself reports a command that passes its limit.",
        "Delegate=yes",
        "OOMPolicy=continue",
        "# Only jail gets the SIGTERM, and passes it to the command.",
        "KillMode=mixed",
        "SuccessExitStatus=143",
        "",
        *_files(service),
        *(() if service.profile.has_network else _NO_NETWORK),
        *([_HARDENING_WITH_USERS] if service.profile.has_root else [_HARDENING, *filters]),
        "",
        "[Install]",
        "WantedBy=multi-user.target",
    ]
    return "\n".join(lines) + "\n"
