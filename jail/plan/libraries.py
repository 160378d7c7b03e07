"""Where the dynamic loader finds libraries: under an allowlist, all that may be mapped as code."""

import fnmatch
import os
from collections.abc import Iterator

from jail.plan import elf, system
from jail.plan.draft import Draft
from jail.plan.rules import Access, Code, Rank, Rule, within

_LD_SO_CONF = "/etc/ld.so.conf"
_MAX_LIBRARIES = 256  # That are read for one program.


def standard_directories(draft: Draft, loader: str) -> list[str]:
    """What `loader`, a path without links, searches for every program."""
    beside = os.path.dirname(loader)
    directories = [beside, "/usr/local/lib", *_configured(draft)]
    if within(beside, "/lib") or within(beside, "/lib64"):  # /usr is not merged, as on Alpine.
        directories.append(f"/usr{beside}")
    if not draft.host.resolve(f"{beside}/libc.so.6").mode:  # As on Fedora for arm64.
        directories += ("/lib64", "/usr/lib64")
    return directories


def _configured(draft: Draft) -> Iterator[str]:
    """The directories in ld.so.conf, such as Gentoo's for the compiler's own libraries."""
    files = [_LD_SO_CONF]
    for file in files:
        if not draft.is_trusted(draft.host.resolve(file)):
            continue
        for line in os.fsdecode(draft.host.read(file)).splitlines():
            match line.partition("#")[0].split():
                case ["include", *patterns]:
                    paths = (os.path.join(os.path.dirname(file), pattern) for pattern in patterns)
                    files += [f for path in paths for f in _glob(draft, path) if f not in files]
                case [directory] if directory.startswith("/"):
                    yield directory


def _glob(draft: Draft, pattern: str) -> list[str]:
    directory, name = os.path.split(pattern)
    real = draft.host.resolve(directory).path
    return [f"{real}/{match}" for match in fnmatch.filter(draft.host.names(directory), name)]


def run_paths(draft: Draft, program: elf.Needs) -> list[str]:
    """A program's own library directories, and those of the libraries that it has there.

    In a Nix or Guix store, every library lies apart and names the directories of the next.
    """
    pending, seen = [program], set[str]()
    for needs in pending:
        for name in needs.libraries:
            candidates = (draft.host.resolve(f"{d}/{name}") for d in needs.library_dirs)
            found = next((candidate for candidate in candidates if candidate.is_file), None)
            if not found or found.path in seen or not draft.is_trusted(found):
                continue
            if len(seen) < _MAX_LIBRARIES:
                seen.add(found.path)
                pending.append(elf.needs(draft.host, found.path))
    directories = [directory for needs in pending for directory in needs.library_dirs]
    return list(dict.fromkeys([*directories, *map(os.path.dirname, sorted(seen))]))


def allow(draft: Draft, directory: str, search: list[str]) -> None:
    """Let the files below `directory` be mapped, but none in a directory of `search`, the PATH."""
    found = draft.host.resolve(directory)
    if not (found.is_dir and draft.accepts(found, directory)):
        return
    on_path = (draft.host.resolve(entry).path for entry in search)
    inside = [path for path in on_path if within(path, found.path)]
    if inside and not _is_for_libraries(draft, found.path, inside):
        return
    why = "libraries of an allowed program"
    draft.rules.append(Rule(found.path, Access.LIBRARIES, why, Rank.PROGRAM, origin=found.path))
    for path in inside:  # Such as /usr/lib64/ccache, or Arch's /usr/lib/jvm/default/bin.
        if not any(rule.code == Code.RUN and within(path, rule.path) for rule in draft.rules):
            why = "programs inside a library directory"
            draft.rules.append(Rule(path, Access.READ, why, Rank.SYSTEM, origin=path))


def _is_for_libraries(draft: Draft, directory: str, on_path: list[str]) -> bool:
    """Whether it is one of the system's lib directories, rather than a prefix or a bin."""
    is_system = any(within(directory, draft.host.resolve(d).path) for d in system.DIRECTORIES)
    is_lib = any(name.startswith("lib") for name in directory.split("/"))
    return is_system and is_lib and directory not in on_path
