"""What a jail gets of the host's /etc.

Every jail gets the few files that the C library and TLS need. One that may run any program also
gets the configuration of installed packages, found by a rule (docs/everyday.md states it).
"""

import functools
import os
import re
import stat
from collections.abc import Iterable, Iterator

from jail.plan import system
from jail.plan.draft import Draft
from jail.plan.host import Host
from jail.plan.rules import Access, Rank, Rules, within
from jail.protocol.spec import Step, StepKind

_BASE = """
alternatives ld.so.cache localtime os-release locale.alias protocols services mime.types magic
ssl/certs ssl/cert.pem ssl/openssl.cnf ca-certificates/extracted pki/ca-trust pki/tls/certs
pki/tls/cert.pem pki/tls/openssl.cnf crypto-policies
"""
_BASE_FOR_ANY_PROGRAM = "debian_version ld.so.conf ld.so.conf.d inputrc"
_CERTIFICATE_DIRECTORIES = ("/etc/ssl/certs", "/etc/pki/tls/certs")

# A package shows itself by a directory in one of these, which has the stem of its name in /etc.
_PACKAGE_DATA = ("/usr/share", "/usr/lib", "/usr/lib64", "/usr/lib/jvm")
# Where a package keeps links to parts of /etc that have other names.
_LINK_DIRECTORIES = ("bin", "conf", "etc")
_SERVICES = ("/usr/lib/systemd/system", "/etc/init.d")
# Stems that say where software comes from and with which login, or how this machine is run.
_PRIVATE_STEMS = """
apk apt conda containers dnf docker dpkg flatpak gem git npm pacman pip rpm yarn yum zypp
apparmor appstream binfmt ca-certificates cloud cni dbus debconf dconf environment firejail
firewalld grub initramfs-tools iproute kernel modprobe modules-load netplan NetworkManager
os-release PackageKit pam pki polkit pulse rancher runit security selinux ssh ssl sysconfig sysctl
systemd sysusers tmpfiles udev X
"""
_PRIVATE_NAME = (
    r"settings.*\.xml|(auth|pip)\.conf.*|\.?(npm|net|yarn|gem|conda)rc|private|.*~"
    r"|.*(secret|passw|credential|token|licen[sc]e).*|.*\.(key|pem|p12|pfx|jks|keytab|env|bak)"
)
_SECRET_WORDS = b"passw passphrase secret token credential _auth key @"
_SECRET = (
    rb"(passw(or)?d|passphrase|secret|token|credentials?|_auth"
    rb"|(api|access|secret|license)[_.-]?key)"
    rb"[\"']?\s*[=:>]\s*[\"']?[^\s\"'<]"
    rb"|private key-|^\s*password\s+\S+\s*$|://[^/\s@\"'<>]{1,200}@"
)
_END_OF_STEM = r"-?\d|[.@]|(?<=...)rc$"
_KNOWN_TABLE = "/public_suffix_list.dat"  # Not text. Leaving it out would split a JDK's mount.
_LARGEST_COPY = 1 << 14
_LARGEST_FILE = 1 << 18
_MOST_ENTRIES = 256  # For one package.
_MOST_NAMES = 1 << 14
_WHY = "an installed package's configuration"


def add_base(draft: Draft, any_program: bool) -> None:
    names = _BASE.split()
    if any_program:
        names += _BASE_FOR_ANY_PROGRAM.split()
    for name in names:
        draft.offer(f"/etc/{name}", "system setting")
    for directory in _CERTIFICATE_DIRECTORIES:
        _hide_private_files(draft, draft.host.resolve(directory).path)


def _hide_private_files(draft: Draft, directory: str) -> None:
    """People keep a server's key beside its certificate, and a jail of root's could read it."""
    for name in draft.host.regular_files(directory):
        try:
            mode = draft.host.machine.lstat(path := f"{directory}/{name}").st_mode
        except OSError:
            continue
        if stat.S_ISREG(mode) and not mode & stat.S_IROTH:
            draft.restrict(path, Access.HIDE, "not everyone may read it", Rank.SAFEGUARD)


def add_packages(draft: Draft, profile_files: Iterable[str]) -> None:
    """Call once jail has made its own files in /etc, which take the place of a package's."""
    own = [path for path in draft.files if within(path, "/etc")]
    own += (f"/etc/{name}" for name in profile_files)
    for path in dict.fromkeys(_configuration(draft.host)):
        found = draft.host.resolve(path)
        if found.links and any(within(found.path, tree) for tree in system.DIRECTORIES):
            if not any(within(file, path) for file in own):
                draft.offer(path, _WHY)
        elif not found.links and draft.is_trusted(found):
            parts = _PublicParts(draft.host, own)
            if parts.is_all_public(path):
                draft.offer(path, _WHY)
            else:
                draft.links |= parts.links
                for part in parts.paths:
                    draft.offer(part, _WHY)


def small_files_copied(host: Host, steps: tuple[Step, ...], rules: Rules) -> tuple[Step, ...]:
    """Writing a small file costs a launch much less than mounting it."""
    mount_points = {step.target for step in steps if step == Step(StepKind.FILE, step.target)}
    copies = {}
    for step in steps:
        if step.kind == StepKind.BIND and step.target in mount_points:
            is_offered = within(step.target, "/etc") and rules[step.target].rank == Rank.SYSTEM
            if is_offered and stat.S_IMODE(host.mode(step.source)) in (0o644, 0o444):
                content = host.read(step.source, _LARGEST_COPY)
                if 0 < len(content) < _LARGEST_COPY:
                    copies[step.target] = os.fsdecode(content)
    return tuple(
        step._replace(source=copies[step.target]) if step.target in copies else step
        for step in steps
        if not (step.kind == StepKind.BIND and step.target in copies)
    )


@functools.lru_cache(maxsize=4096)
def _stem(name: str) -> str:
    """`java-17-openjdk` gives java, `chromium.d` chromium, and `nanorc` nano."""
    return re.split(_END_OF_STEM, name, maxsplit=1)[0]


def _configuration(host: Host) -> Iterator[str]:
    """The paths in /etc that belong to a package which is neither a service nor a private one."""
    names = host.names("/etc")
    stems = set(map(_stem, names)) - {"", *_PRIVATE_STEMS.split()}
    data: dict[str, list[str]] = {}
    for directory in _PACKAGE_DATA:
        for name in host.names(directory, _MOST_NAMES):
            if ".so" not in name and (stem := _stem(name)) in stems:
                data.setdefault(stem, []).append(f"{directory}/{name}")
    places = list(_SERVICES)
    if not host.resolve("/usr/sbin").links:  # Else it holds every program.
        places.append("/usr/sbin")
    prefixes = tuple(data)
    for directory in places:
        for name in host.names(directory, _MOST_NAMES):
            if name.startswith(prefixes):
                data.pop(_stem(name), None)
    found = [f"/etc/{name}" for name in names if _stem(name) in data]
    yield from found
    for directories in data.values():
        for path in _link_targets(host, directories):
            is_new = not any(within(path, other) for other in found)
            if is_new and _stem(path.split("/")[2]) in stems:
                yield path


def _link_targets(host: Host, directories: list[str]) -> Iterator[str]:
    """The files directly in /etc that a package links to, as Fedora's Maven does to m2.conf."""
    for directory in directories:
        if not directory.startswith("/usr/share/"):
            continue
        for inner in _LINK_DIRECTORIES:
            if not host.machine.lexists(f"{directory}/{inner}"):
                continue  # Asked directly, so that no launch has to ask again.
            for name in host.names(f"{directory}/{inner}", _MOST_ENTRIES):
                found = host.resolve(f"{directory}/{inner}/{name}")
                if found.is_file and os.path.dirname(found.path) == "/etc":
                    yield found.path


class _PublicParts:
    """Goes through one package's tree, for the fewest mounts that leave out all that is private."""

    def __init__(self, host: Host, own: list[str]) -> None:
        self._host, self._own, self._budget = host, own, _MOST_ENTRIES
        self.paths: list[str] = []
        self.links: dict[str, str] = {}

    def is_all_public(self, path: str) -> bool:
        """If it is not, its public parts are added to `paths` and `links`."""
        if path in self._own or re.fullmatch(_PRIVATE_NAME, os.path.basename(path).lower()):
            return False
        mode = self._host.mode(path)
        if stat.S_ISLNK(mode):  # In the jail it leads only to what is granted anyway.
            return True
        if not mode & stat.S_IROTH:
            return False
        if stat.S_ISREG(mode):
            is_known = path.endswith(_KNOWN_TABLE)
            return is_known or not _may_hold_secret(self._host.read(path, _LARGEST_FILE))
        if not (stat.S_ISDIR(mode) and mode & stat.S_IXOTH):
            return False
        names = self._host.names(path, _MOST_ENTRIES)
        self._budget -= len(names)
        if self._budget <= 0:
            return False
        public = [child for name in names if self.is_all_public(child := f"{path}/{name}")]
        if len(public) == len(names) and not any(within(file, path) for file in self._own):
            return True
        for child in public:
            if stat.S_ISLNK(self._host.mode(child)):
                self.links.update(self._host.resolve(child).links[:1])
            elif self._host.resolve(child).is_file or self._host.names(child):
                self.paths.append(child)
        return False


@functools.lru_cache(maxsize=256)  # Each new workspace is planned afresh, with the same /etc.
def _may_hold_secret(content: bytes) -> bool:
    """What is too large to read, or is not text, is taken to."""
    if len(content) >= _LARGEST_FILE or b"\0" in content:
        return True
    text = content.lower()
    lines = {line for word in _SECRET_WORDS.split() for line in _lines_with(word, text)}
    return any(re.search(_SECRET, line) for line in lines if not line.lstrip().startswith(b"#"))


def _lines_with(word: bytes, text: bytes) -> Iterator[bytes]:
    """Finding a word is far quicker than matching an expression."""
    end = 0
    while (position := text.find(word, end)) >= 0:
        if (end := text.find(b"\n", position)) < 0:
            end = len(text)
        yield text[text.rfind(b"\n", 0, position) + 1 : end]
