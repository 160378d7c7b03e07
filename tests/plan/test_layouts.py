"""Other distributions' layouts, as tables. Paths are followed in the tree that a plan builds."""

import stat
import struct

import pytest
from fake_host import DEBIAN, DIRECTORY, PROGRAM, FakeHost, Special, link

from jail import Profile
from jail.features.network.plan import egress
from jail.plan.host import walk
from jail.plan.phases import plan
from jail.plan.rules import Code, decide
from jail.policy.options import Request
from jail.protocol.spec import StepKind

WS = "/home/alice/project"


def elf(loader="", run_path="", needed=()):
    """A file with the headers of a dynamically linked program or library."""
    strings, entries = f"{loader}\0", [(5, 0)]
    for tag, text in [(29, run_path), *((1, name) for name in needed)]:
        if text:
            entries.append((tag, 1024 + len(strings)))
            strings += f"{text}\0"
    dynamic = b"".join(struct.pack("<qQ", *entry) for entry in entries)
    segments = [(1, 0, 0, 4096), (2, 512, 512, len(dynamic)), (3, 1024, 1024, len(loader))]
    head = b"\x7fELF\x02\x01".ljust(32, b"\0") + struct.pack("<Q16xH6x", 64, len(segments))
    head += b"".join(struct.pack("<I4xQQ8xQ16x", *segment) for segment in segments)
    content = (head.ljust(512, b"\0") + dynamic).ljust(1024, b"\0") + strings.encode()
    return Special(stat.S_IFREG | 0o755, content)


def planned(files, variables=None, workspace=WS, **settings):
    host = FakeHost({workspace: DIRECTORY, **files}, variables)
    return plan(Request(Profile(**settings), workspace), host)


def rule_in_jail(made, path):
    """The rule of the host's file that `path` leads to in the jail, if it leads to one."""
    words, files = made.spec.bwrap, made.host.machine.files
    links = {words[i + 2]: words[i + 1] for i, word in enumerate(words) if word == "--symlink"}
    links |= {step.target: step.source for step in made.spec.steps if step.kind == StepKind.LINK}
    directories = {step.target for step in made.spec.steps if step.kind != StepKind.LINK}

    def mode(path):
        if (rule := decide(made.rules, path)) and rule.from_host:
            return files[path].mode if path in files else 0
        if path in links:
            return stat.S_IFLNK
        is_above = any(other.startswith(f"{path}/") for other in made.rules)
        return stat.S_IFDIR if path in directories or is_above else 0

    found = walk(path, mode, lambda path: links.get(path) or files[path].content.decode())
    rule = decide(made.rules, found.path)
    return rule if found.mode and rule and rule.from_host else None


def system(loader):
    return {"/usr/bin/bwrap": PROGRAM, "/usr/bin/cat": elf(loader), "/usr/bin/sh": elf(loader)}


def store(top):
    """As Nix and Guix have it: nothing in /usr, and each library in a directory of its own."""
    loader = f"{top}/1-glibc/lib/ld-linux-x86-64.so.2"
    return {
        loader: elf(),
        f"{top}/1-glibc/lib/libc.so.6": elf(),
        f"{top}/2-attr/lib/libattr.so.1": elf(),
        f"{top}/3-acl/lib/libacl.so.1": elf("", f"{top}/2-attr/lib", ["libattr.so.1"]),
        f"{top}/4-coreutils/bin/coreutils": elf(loader, f"{top}/3-acl/lib", ["libacl.so.1"]),
        f"{top}/4-coreutils/bin/cat": link("coreutils"),
        f"{top}/5-bwrap/bin/bwrap": PROGRAM,
        f"{top}/5-bwrap/bin/sh": elf(loader),
        f"{top}/6-profile/bin/cat": link(f"{top}/4-coreutils/bin/cat"),
        f"{top}/6-profile/bin/bwrap": link(f"{top}/5-bwrap/bin/bwrap"),
        f"{top}/6-profile/bin/sh": link(f"{top}/5-bwrap/bin/sh"),
        f"{top}/7-system/sw": link(f"{top}/6-profile"),
        "/run/current-system": link(f"{top}/7-system"),
    }


MERGED = {"/bin": link("usr/bin"), "/lib": link("usr/lib")}
X86, ARM = "/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1"
MUSL = "/lib/ld-musl-x86_64.so.1"
FEDORA = MERGED | {"/lib64": link("usr/lib64"), "/usr/lib64/libc.so.6": elf()}
ARCH = MERGED | system(X86) | {"/lib64": link("usr/lib"), "/usr/lib/ld-linux-x86-64.so.2": elf()}
STORE_PATH = "/run/current-system/sw/bin"
# The files, the caller's PATH, and a library that `cat` needs.
LAYOUTS = {
    "fedora-arm64": (FEDORA | system(ARM) | {f"/usr{ARM}": elf()}, "/usr/bin", "/lib64/libc.so.6"),
    "fedora-ccache": (
        FEDORA | system(X86) | {f"/usr{X86}": elf(), "/usr/lib64/ccache/sh": PROGRAM},
        "/usr/lib64/ccache:/usr/bin",
        "/lib64/libc.so.6",
    ),
    "arch-java": (
        ARCH | {"/usr/lib/libc.so.6": elf(), "/usr/lib/jvm/default/bin/sh": PROGRAM},
        "/usr/lib/jvm/default/bin:/usr/bin",
        "/usr/lib/libc.so.6",
    ),
    "gentoo": (
        FEDORA
        | system(X86)
        | {
            f"/usr{X86}": elf(),
            "/etc/ld.so.conf": "include ld.so.conf.d/*.conf\ninclude /etc/ld.so.conf\n",
            "/etc/ld.so.conf.d/05gcc.conf": "/usr/lib/gcc/14  # The compiler's.\n/usr/bin\n/usr\n",
            "/usr/lib/gcc/14/libgcc_s.so.1": elf(),
        },
        "/usr/bin",
        "/usr/lib/gcc/14/libgcc_s.so.1",
    ),
    "alpine": (
        system(MUSL) | {MUSL: elf(), "/usr/lib/libacl.so.1": elf()},
        "/usr/bin",
        "/usr/lib/libacl.so.1",
    ),
    "void-musl": (
        MERGED | system(MUSL) | {f"/usr{MUSL}": link("libc.so"), "/usr/lib/libc.so": elf()},
        "/usr/bin",
        "/usr/lib/libc.so",
    ),
    "nixos": (store("/nix/store"), STORE_PATH, "/nix/store/2-attr/lib/libattr.so.1"),
    "guix": (store("/gnu/store"), STORE_PATH, "/gnu/store/2-attr/lib/libattr.so.1"),
}


def on_path(made, name):
    rules = (rule_in_jail(made, f"{entry}/{name}") for entry in made.env["PATH"].split(":"))
    return next(filter(None, rules))


@pytest.mark.parametrize(("files", "path", "library"), LAYOUTS.values(), ids=LAYOUTS)
def test_an_allowed_program_has_its_loader_and_libraries_and_no_other_runs(files, path, library):
    made = planned(files, {"PATH": path}, allow_exec=("cat",))
    (loader,) = made.loaders
    assert on_path(made, "cat").code == rule_in_jail(made, loader).code == Code.RUN
    assert rule_in_jail(made, library).code != Code.NONE
    others = [name for name in files if name.endswith("/sh")]
    assert {rule_in_jail(made, name).code for name in others} == {Code.NONE}


@pytest.mark.parametrize("top", ["/nix/store", "/gnu/store"])
def test_a_stores_programs_are_on_the_path_of_a_shell(top):
    made = planned(store(top), {"PATH": STORE_PATH}, allow_exec=None)
    assert on_path(made, "sh").path == top and made.spec.holder.startswith(top)


def test_an_allowed_directory_inside_the_library_directory_stays_allowed():
    files, path, _ = LAYOUTS["arch-java"]
    made = planned(files, {"PATH": path}, allow_exec=("/usr/lib/jvm",))
    assert rule_in_jail(made, "/usr/lib/jvm/default/bin/sh").code == Code.RUN


def test_a_library_that_a_jail_could_write_names_no_directory():
    files = ARCH | {
        "/usr/bin/cat": elf(X86, f"{WS}/lib", ["libx.so"]),
        f"{WS}/lib/libx.so": elf("", "/usr/libexec"),
        "/usr/libexec/helper": PROGRAM,
    }
    assert not rule_in_jail(planned(files, allow_exec=("cat",)), "/usr/libexec/helper").code


PEM = "-----BEGIN CERTIFICATE-----\nQUJD\n-----END CERTIFICATE-----\n"
STORES = {
    "debian": {"/etc/ssl/certs/ca-certificates.crt": PEM},
    "fedora-44": {"/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem": f"# A name\n{PEM}"},
    "arch": {
        "/etc/ssl/cert.pem": link("../ca-certificates/extracted/tls-ca-bundle.pem"),
        "/etc/ca-certificates/extracted/tls-ca-bundle.pem": PEM,
    },
    "suse": {
        "/etc/ssl/ca-bundle.pem": link("../../var/lib/ca-certificates/ca-bundle.pem"),
        "/var/lib/ca-certificates/ca-bundle.pem": PEM,
    },
    "alpine": {"/etc/ssl/cert.pem": PEM},
    "nixos": {
        "/etc/ssl/certs/ca-certificates.crt": link("/etc/static/ca-certificates.crt"),
        "/etc/static": link("/nix/store/1-etc"),
        "/nix/store/1-etc/ca-certificates.crt": PEM,
    },
    "no-bundle": {"/etc/ssl/certs/one.pem": PEM, "/etc/ssl/certs/0a1b2c3d.0": link("one.pem")},
}


@pytest.mark.parametrize("files", STORES.values(), ids=STORES)
def test_the_systems_authorities_are_trusted(files):
    assert egress.of(planned(DEBIAN | files, allow_hosts=("example.com",))).bundle == PEM


@pytest.mark.parametrize(("top", "bundle"), [("/opt", PEM), (WS, "")])
@pytest.mark.parametrize(("name", "end"), [("SSL_CERT_DIR", ""), ("NIX_SSL_CERT_FILE", "/a.pem")])
def test_the_callers_authorities_too_unless_a_jail_could_write_them(top, bundle, name, end):
    files, variables = DEBIAN | {f"{top}/ca/a.pem": PEM}, {name: f"{top}/ca{end}"}
    assert egress.of(planned(files, variables, allow_hosts=("example.com",))).bundle == bundle


@pytest.mark.parametrize(
    ("links", "real"),
    [
        ({"/home": link("var/home")}, "/var/home/alice"),
        ({"/home": link("/usr/home")}, "/usr/home/alice"),
        ({"/home/alice": link("/data/alice")}, "/data/alice"),
        ({"/home": link("var/home"), "/var/home/alice": link("/data/alice")}, "/data/alice"),
    ],
)
@pytest.mark.parametrize("read", [(), ("/home/alice/data",)])
def test_a_home_behind_a_link_keeps_its_spellings(links, real, read):
    files = DEBIAN | links | {f"{real}/data/file": ""}
    made = planned(files, workspace=f"{real}/project", read=read)
    assert not any(s.target == "/home" and s.kind == StepKind.LINK for s in made.spec.steps)
    for home in ("/home/alice", "/home/jail", real):
        assert rule_in_jail(made, f"{home}/project").path == f"{real}/project"
        assert not read or rule_in_jail(made, f"{home}/data/file")


def test_silverblues_usr_local_and_nix_are_in_var():
    files = {"/usr/local": link("../var/usrlocal"), "/var/usrlocal/bin/tool": PROGRAM}
    files |= {"/nix": link("var/nix"), "/var/nix/store/1-a/bin/a": PROGRAM}
    made = planned(DEBIAN | files, allow_exec=None)
    assert on_path(made, "tool") and rule_in_jail(made, "/nix/store/1-a/bin/a")
