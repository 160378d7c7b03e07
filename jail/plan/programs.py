"""The program allowlist: each entry becomes the only kind of mount that can hold code."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from jail.errors import ProfileError
from jail.plan import elf, grants, libraries, system
from jail.plan.draft import Draft
from jail.plan.host import Account, Host, Resolved
from jail.plan.rules import Access, Code, Rank, within

_GIT_HELPERS = ("lib/git-core", "libexec/git-core")


class Allowed(NamedTuple):
    directories: list[str]  # Where the allowed names were found, for PATH.
    loaders: tuple[bytes, ...]


def trusted_path(draft: Draft) -> list[str]:
    """Where a program's name may be looked up: never where jailed code could have put one."""
    return [entry for entry in _search_path(draft) if draft.is_trusted(draft.host.resolve(entry))]


def _search_path(draft: Draft) -> list[str]:
    """Shims are shell scripts that choose a program, so the program behind them is used instead."""
    entries = dict.fromkeys([*draft.host.search_path(), *system.DEFAULT_PATH])
    return [e for e in entries if draft.host.resolve(e).is_dir and not e.endswith("/shims")]


def which(draft: Draft, name: str, directories: list[str]) -> Iterator[tuple[str, Resolved]]:
    for directory in directories:
        found = draft.host.resolve(f"{directory}/{name}")
        if found.is_program and draft.accepts(found, f"{directory}/{name}"):
            yield directory, found


def host_program(name: str) -> str | None:
    """The path of a program for jail to run on the host, where no jail could have written it."""
    draft = outside_a_plan()
    for directory, _ in which(draft, name, trusted_path(draft)):
        # Under the name that was asked for, as a multi-call binary goes by it.
        return f"{draft.host.resolve(directory).path}/{name}"
    return None


def outside_a_plan() -> Draft:
    """A draft that distrusts the recorded trees, and the current directory as a run would."""
    host = Host()
    try:
        here = os.getcwd()
    except FileNotFoundError:
        here = "/"
    draft = Draft(host, here, None)
    if within(host.home, here) or within("/usr/bin", here) or here == "/dev":
        draft.tainted.clear()  # No jail can have had it as its workspace.
    return draft


def add(draft: Draft, names: tuple[str, ...], account: Account) -> Allowed:
    search, used = trusted_path(draft), set()
    everywhere = _search_path(draft)  # `which` skips what is untrusted there, and says why.
    programs: list[Resolved] = []
    if "any" in names:
        draft.warnings.append(
            'exec.allow: "any" in a list means the one program of that name; for every program, '
            'write exec.allow = "any", as the dev profile does'
        )
    for name in names:
        if "/" in name:
            matches = [_by_path(draft, name, account)]
        else:
            # A name that is not installed is no error: one profile serves many machines.
            named = list(which(draft, name, everywhere))
            used |= {directory for directory, _ in named}
            matches = [found for _, found in named]
        for found in matches:
            draft.grant(found, Access.READ, f"exec.allow has {name}", Rank.PROGRAM, Code.RUN)
        programs += matches
    needs = [
        _add_companions(draft, found, search) for found in {p.path: p for p in programs}.values()
    ]
    if any(found.is_dir for found in programs):  # Assume that it holds the host's usual kind.
        needs += (elf.needs(draft.host, found.path) for _, found in which(draft, "cat", search))
    loaders = {_add_loader(draft, path, search) for path in {n.loader for n in needs} if path}
    return Allowed([entry for entry in search if entry in used], tuple(sorted(loaders - {b""})))


def _by_path(draft: Draft, name: str, account: Account) -> Resolved:
    found = draft.host.resolve(draft.locate(name))
    grants.refuse_planted(draft, found, f"exec.allow: {name}")
    if not (found.is_file or found.is_dir):
        raise ProfileError(f"exec.allow: {found.path} does not exist")
    if problem := grants.exposure(draft, found, account, Access.READ):
        raise ProfileError(f"refusing to allow {found.path}: {problem}")
    return found


def _add_companions(draft: Draft, program: Resolved, search: list[str]) -> elf.Needs:
    needs = elf.needs(draft.host, program.path)
    if draft.is_tainted(program.path):  # A jail may have forged its header: trust only the loader.
        if needs.library_dirs:
            draft.accepts(program, f"the library path of {program.path}")
        return elf.Needs(needs.loader)
    prefix, name = os.path.dirname(os.path.dirname(program.path)), os.path.basename(program.path)
    directories = libraries.run_paths(draft, needs)
    if name == "git":
        for helpers in (draft.host.resolve(f"{prefix}/{path}") for path in _GIT_HELPERS):
            if helpers.is_dir and draft.accepts(helpers, helpers.path):
                draft.grant(helpers, Access.READ, "git's helpers", Rank.PROGRAM, Code.RUN)
    elif name.startswith("python3."):
        own = [f"{prefix}/{lib}/{name}" for lib in ("lib", "lib64")]
        for directory in (*own, *needs.library_dirs):  # Away from /usr, it needs these.
            draft.offer(directory, f"the library of {name}")
        directories += (*own, f"{prefix}/lib/python3", f"{prefix}/local/lib/{name}")
    for directory in directories:
        libraries.allow(draft, directory, search)
    return needs


def _add_loader(draft: Draft, path: str, search: list[str]) -> bytes:
    """Returns the loader's first bytes, by which the launcher refuses to run it as a program."""
    found = draft.host.resolve(path)
    name = os.path.basename(found.path)
    is_musl = name == "libc.so" and os.path.basename(path).startswith("ld-musl-")  # One file.
    is_loader = found.is_program and (name.startswith("ld-") or is_musl)
    mounted = any(r.rank == Rank.SYSTEM and within(found.path, r.path) for r in draft.rules)
    if not (is_loader and mounted and draft.is_trusted(found)):
        return b""
    why = "the dynamic loader of an allowed program"
    draft.grant(found, Access.READ, why, Rank.PROGRAM, Code.RUN)
    draft.loaders.add(found.path)
    for directory in libraries.standard_directories(draft, found.path):
        libraries.allow(draft, directory, search)
    return draft.host.read(found.path, 128)
