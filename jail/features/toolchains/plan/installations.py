"""The code that one program of the host needs: its file, its interpreter and its installation."""

import os
import re

from jail.plan import elf
from jail.plan.host import Resolved
from jail.plan.planner import JailDraft
from jail.plan.rules import Access, Rank, ancestors, within

# Never `etc`, `var` or all of `conf`, which hold settings and passwords.
_CODE = "lib lib64 libexec include node_modules package.json pyvenv.cfg"
# A name that marks a kind of installation, and what that kind has besides.
_KINDS = {
    "pyvenv.cfg": "",
    "include": "",
    "release": "release jmods jre conf/security conf/logging.properties",  # A JDK.
    "boot": "boot conf/logging",  # Maven.
    "go.env": "pkg src VERSION go.env",
    "VERSION": "pkg/tool pkg/include VERSION",
    "specifications": "gems specifications extensions",  # Ruby's gems.
    "Cellar": "Cellar opt sbin etc/ca-certificates/cert.pem",  # Homebrew.
    "conda-meta": "sbin ssl/cacert.pem ssl/cert.pem x86_64-conda-linux-gnu aarch64-conda-linux-gnu",
}
_SHARED = ("/usr", "/opt", "/var", "/etc", "/srv", "/mnt", "/run", "/tmp")
_BESIDE_A_PROGRAM = re.compile(r"lib(64|exec)?|node_modules|_internal|.*\.(jar|so(\.\d+)*)")
PYTHON = re.compile(r"python3\.\d+t?")


class Installations:
    """Offers each path once, and none that lies in a directory that it has offered."""

    def __init__(self, draft: JailDraft, why: str) -> None:
        self.draft, self._host, self._why = draft, draft.host, why
        self._offered = set(draft.system_dirs)
        self._programs: set[str] = set()
        self._prefixes: dict[str, bool] = {}

    def is_system(self, path: str) -> bool:
        return any(within(path, directory) for directory in self.draft.system_dirs)

    def is_offered(self, path: str) -> bool:
        return path in self._offered or not self._offered.isdisjoint(ancestors(path))

    def is_shared(self, prefix: str) -> bool:
        """Whether `prefix` holds much besides one installation, as ~ and ~/.local do."""
        home = self._host.home
        others = (*_SHARED, f"{home}/.local/share", self._host.config_home)
        return within(f"{home}/.local", prefix) or prefix in others

    def offer(self, path: str) -> None:
        found = self._host.resolve(path)
        if not found.mode:
            return
        if self.is_offered(found.path):
            self.keep_links(found)
        elif self.draft.offer(path, self._why):
            self._offered.add(found.path)

    def offer_parts(self, root: str, parts: str) -> None:
        for part in parts.split():
            self.offer(f"{root}/{part}")

    def keep_links(self, found: Resolved) -> None:
        """Let the jail follow the same links, which by themselves grant nothing."""
        for link, text in found.links:
            if self.draft.is_tainted(link):
                return  # Jailed code chose the rest of the way.
            if not self.is_offered(link):
                self.draft.links[link] = text

    def is_code(self, found: Resolved) -> bool:
        """The mode is not enough: on some file systems every file is executable."""
        return found.is_program and self._host.read(found.path, 4).startswith((b"#!", b"\x7fELF"))

    def add_program(self, name: str) -> None:
        """`name` is an absolute path that no jailed code chose."""
        program = self._host.resolve(name)
        if not program.is_program:
            return
        if self.draft.is_workspace_or_writable(program.path) or self.is_system(program.path):
            self.keep_links(program)
            return
        if not self.draft.accepts(program, name) or not self.is_code(program):
            return
        self.keep_links(program)
        if program.path not in self._programs:
            self._programs.add(program.path)
            self._add_surroundings(program.path)
            self.offer(program.path)
            self._add_needs(program.path)

    def add_prefix(self, prefix: str) -> bool:
        """Offer what lies beside `prefix`/bin. Returns whether it is a known kind, bin included."""
        if prefix not in self._prefixes:
            self._prefixes[prefix] = False
            if not self.is_shared(prefix) and not self.is_system(prefix):
                self._prefixes[prefix] = self._add_parts(prefix)
        return self._prefixes[prefix]

    def _add_parts(self, prefix: str) -> bool:
        names = set(self._host.names(prefix))
        kinds = [parts for mark, parts in _KINDS.items() if mark in names]
        if "VERSION" in names and self._host.resolve(f"{prefix}/src/runtime").is_dir:
            kinds.append("src")  # Go before it had go.env.
        if kinds:
            self.offer_parts(prefix, "bin share")
        elif "share" in names:  # It may be anything, so only what is named for a program is data.
            programs = set(self._host.names(f"{prefix}/bin"))
            for name in self._host.names(f"{prefix}/share"):
                if name in programs or name.rpartition("-")[0] in programs:
                    self.offer(f"{prefix}/share/{name}")
        self.offer_parts(prefix, " ".join([*sorted(names.intersection(_CODE.split())), *kinds]))
        if "pyvenv.cfg" in names:
            self.add_program(f"{prefix}/bin/python")
        return bool(kinds)

    def _add_surroundings(self, program: str) -> None:
        directory, name = os.path.split(program)
        prefix = os.path.dirname(directory)
        if modules := [path for path in ancestors(program) if path.endswith("/node_modules")]:
            self.offer(modules[-1])  # All of it: a package's dependencies can lie beside it.
        elif within(prefix, f"{self._host.home}/.codex/packages"):
            # Codex's installer puts each release in a secret location, where `offer` cannot reach.
            self.draft.grant(self._host.resolve(prefix), Access.READ, self._why, Rank.SAFEGUARD)
        elif directory.endswith(("/bin", "/sbin", "/condabin", "/libexec")):
            self.add_prefix(prefix)
            if PYTHON.fullmatch(name):
                self.offer(f"{prefix}/lib/{name}")
        elif not self.is_shared(directory) and directory not in self._prefixes:
            self._prefixes[directory] = False
            for beside in filter(_BESIDE_A_PROGRAM.fullmatch, self._host.names(directory)):
                self.offer(f"{directory}/{beside}")

    def _add_needs(self, program: str) -> None:
        needs = elf.needs(self._host, program)
        for directory in needs.library_dirs:
            if os.path.basename(os.path.normpath(directory)) in ("lib", "lib64"):
                self.offer(directory)
        if needs.loader:
            self.add_program(needs.loader)
        if not (needs.interpreter and needs.interpreter.startswith("/")):
            return
        self.add_program(needs.interpreter)
        directory, name = os.path.split(needs.interpreter)
        prefix = os.path.dirname(directory)
        local = f"{self._host.home}/.local"
        if self._host.resolve(f"{prefix}/pyvenv.cfg").is_file:
            if self.draft.accepts(self._host.resolve(prefix), needs.interpreter):
                self.add_prefix(prefix)
        elif name.startswith("python") and os.path.dirname(program) == f"{local}/bin":
            for version in filter(PYTHON.fullmatch, self._host.names(f"{local}/lib")):
                self.offer(f"{local}/lib/{version}/site-packages")  # From `pip install --user`.
