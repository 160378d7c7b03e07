"""The code that one program of the host needs: its file, its interpreter and its installation."""

import os
import re
import stat

from jail.features.toolchains.plan import kinds
from jail.plan import elf, globs
from jail.plan.host import Resolved
from jail.plan.planner import JailDraft
from jail.plan.rules import Access, Rank, ancestors, within

_SHARED = ("/usr", "/opt", "/var", "/etc", "/srv", "/mnt", "/run", "/tmp")
_ELF = b"\x7fELF"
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
            if found.is_dir and found.mode & stat.S_IROTH:
                self._hide_private_files(found.path)

    def _hide_private_files(self, directory: str) -> None:
        """An installer gives everyone its files, so the user put these here. Going through the
        directories below would take seconds."""
        for name in self._host.regular_files(directory):
            try:
                mode = self._host.machine.lstat(path := f"{directory}/{name}").st_mode
            except OSError:
                continue
            if not mode & (stat.S_IROTH | stat.S_IXUSR):
                self.draft.restrict(path, Access.HIDE, "not everyone may read it", Rank.SAFEGUARD)

    def offer_parts(self, root: str, parts: str) -> None:
        for part in parts.split():
            for path in globs.existing(self._host, root, part):
                self.offer(path)

    def keep_links(self, found: Resolved) -> None:
        """Let the jail follow the same links, which by themselves grant nothing."""
        for link, text in found.links:
            if self.draft.is_tainted(link):
                return  # Jailed code chose the rest of the way.
            if not self.is_offered(link):
                self.draft.links[link] = text

    def is_code(self, found: Resolved) -> bool:
        """The mode is not enough: on some file systems every file is executable."""
        return found.is_program and self._host.read(found.path, 4).startswith((b"#!", _ELF))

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
        """Offer the code in `prefix` if that proves to be an installation, and say if it does."""
        if prefix not in self._prefixes:
            is_own = not self.is_shared(prefix) and not self.is_system(prefix)
            parts = kinds.code_in(self._host, prefix) if is_own else ""
            self._prefixes[prefix] = bool(parts)
            self.offer_parts(prefix, parts)
            if "pyvenv.cfg" in parts:
                self.add_program(f"{prefix}/bin/python")
        return self._prefixes[prefix]

    def _add_surroundings(self, program: str) -> None:
        directory, name = os.path.split(program)
        prefix = os.path.dirname(directory)
        codex = self._host.variable("CODEX_HOME") or f"{self._host.home}/.codex"
        if modules := [path for path in ancestors(program) if path.endswith("/node_modules")]:
            self.offer(modules[-1])  # All of it: a package's dependencies can lie beside it.
        elif within(prefix, self._host.resolve(self.draft.locate(f"{codex}/packages")).path):
            # Codex's installer puts each release in a secret location, where `offer` cannot reach.
            self.draft.grant(self._host.resolve(prefix), Access.READ, self._why, Rank.SAFEGUARD)
        elif not directory.endswith(("/bin", "/sbin", "/condabin", "/libexec")):
            self.add_prefix(directory)
        elif not self.add_prefix(prefix) and self.is_python(program):
            self.offer(f"{prefix}/lib/{name}")  # One that was installed into ~/.local.

    def is_python(self, program: str) -> bool:
        """Whether `program` is PREFIX/bin/python3.N, with its standard library."""
        directory, name = os.path.split(program)
        if not (PYTHON.fullmatch(name) and directory.endswith("/bin")):
            return False
        return self._host.resolve(f"{os.path.dirname(directory)}/lib/{name}/os.py").is_file

    def _add_libraries(self, directory: str) -> None:
        """`directory` is on a program's run path. Unless an installer made it, it may hold more."""
        found = self._host.resolve(directory)
        if not (found.is_dir and self.draft.accepts(found, directory)):
            return
        if not self.is_offered(found.path):
            self.add_prefix(os.path.dirname(found.path))
        self.keep_links(found)
        for name in () if self.is_offered(found.path) else self._host.names(directory):
            if ".so" in name and self._host.read(f"{directory}/{name}", 4) == _ELF:
                self.offer(f"{directory}/{name}")

    def _add_needs(self, program: str) -> None:
        needs = elf.needs(self._host, program)
        for directory in needs.library_dirs:
            self._add_libraries(directory)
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
