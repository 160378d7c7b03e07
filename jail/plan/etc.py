"""What a jail gets of the host's /etc.

Every jail gets the few files that the C library and TLS need. One that may run any program also
gets a few more by name, and packages' files for as long as they are just as they were shipped.
"""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator

from jail.plan import globs, package_records
from jail.plan.draft import Draft
from jail.plan.host import Host
from jail.plan.rules import Access, Rank, Rules, ancestors, within
from jail.protocol.spec import Step, StepKind

_BASE = """
alternatives ld.so.cache localtime os-release locale.alias protocols services mime.types magic
ssl/certs ssl/cert.pem ssl/openssl.cnf ca-certificates/extracted pki/ca-trust pki/tls/certs
pki/tls/cert.pem pki/tls/openssl.cnf crypto-policies
"""
_BASE_FOR_ANY_PROGRAM = "debian_version ld.so.conf ld.so.conf.d inputrc"
_CERTIFICATE_DIRECTORIES = ("/etc/ssl/certs", "/etc/pki/tls/certs")

# Programs do not start without these, and their formats have no place for a login. So they are
# given even if they were generated or edited, or the host has no record of them.
_NAMED = """
manpath.config man_db.conf man.conf fonts/fonts.conf xml/catalog xml/*.xml
texmf/web2c/texmf.cnf R/ldpaths m2.conf maven/m2.conf maven/logging/*.properties
java/maven.conf java/java.conf
"""
_JDKS = "java-* java/java-*/*/conf java/java-*/*/lib"  # Fedora has each in two halves.
_NAMED_IN_A_JDK = """
security/java.security security/java.policy security/default.policy security/nss.cfg
security/policy/*/*.policy security/blocked.certs security/public_suffix_list.dat logging.properties
"""
# A jail has no use for these, or makes its own. Passing over them only saves time.
_UNUSED = """
apache2 apk apparmor.d apt bash.bashrc bash_completion.d ca-certificates conf.d containers cron.d
cron.daily cron.hourly cron.monthly cron.weekly cupshelpers dbus-1 default dhcp docker dpkg
environment.d gitconfig init.d kernel libnl-3 lighttpd logcheck logrotate.d modprobe.d pam.d profile
profile.d pulse sane.d security selinux skel ssh ssl sv sysctl.d systemd udev ufw update-motd.d X11
xdg
"""
_LARGEST_COPY = 1 << 14
_LARGEST_FILE = 1 << 20
_MOST_ENTRIES = 256  # In one directory.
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
    recorded, named = package_records.in_etc(draft), _named(draft.host)
    passed_over = {*_UNUSED.split(), *_BASE.split(), *_BASE_FOR_ANY_PROGRAM.split()}
    entries = {path.split("/")[2] for path in (*recorded, *named)} - passed_over
    above_own = {directory for path in own for directory in ancestors(path)}
    # File by file, as a whole directory would also show what is put there while the jail is open.
    for path, mode in _public_files(draft.host, [f"/etc/{n}" for n in sorted(entries)], set(own)):
        if path in above_own:
            continue
        if not stat.S_ISLNK(mode):
            if path in named or _is_as_shipped(draft.host, path, recorded.get(path)):
                draft.offer(path, _WHY)
        elif not draft.is_tainted(os.path.dirname(path)):
            with contextlib.suppress(OSError):  # In the jail it leads only to what is granted.
                draft.links[path] = draft.host.machine.readlink(path)


def _named(host: Host) -> set[str]:
    jdks = (path for each in _JDKS.split() for path in globs.existing(host, "/etc", each))
    patterns = [("/etc", pattern) for pattern in _NAMED.split()]
    patterns += ((jdk, pattern) for jdk in jdks for pattern in _NAMED_IN_A_JDK.split())
    return {path for top, pattern in patterns for path in globs.existing(host, top, pattern)}


def _public_files(host: Host, pending: list[str], own: set[str]) -> Iterator[tuple[str, int]]:
    """The files and links at or below these paths that every user may read, with their modes."""
    for path in pending:
        if path in own or not (mode := host.mode(path)) & stat.S_IROTH:
            continue
        if stat.S_ISDIR(mode) and mode & stat.S_IXOTH:
            pending += (f"{path}/{name}" for name in host.names(path, _MOST_ENTRIES))
        elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            yield path, mode


def _is_as_shipped(host: Host, path: str, checksum: package_records.Checksum | None) -> bool:
    if checksum is None or host.mode(path) & 0o111:  # A script here is a service's hook.
        return False
    return checksum.matches(host.read(path, _LARGEST_FILE + 1))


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
