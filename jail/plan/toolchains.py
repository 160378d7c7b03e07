"""Interpreters and compilers outside the system directories: their code, never their settings."""

import os
import re

from jail.plan import secrets
from jail.plan.draft import Draft
from jail.plan.host import Resolved
from jail.plan.rules import Rank, within

_WHY = "files.toolchains"
_TOOLS = """
python3 python uv uvx node npm npx pnpm yarn bun deno cargo rustc go java ruby perl gcc clang
"""
_PREFIX_PARTS = "bin lib lib64 libexec include pyvenv.cfg conf/security release"
_GO_PARTS = "pkg src VERSION go.env"
# A version manager's shims need these parts of its root.
_MANAGER_PARTS = "shims bin libexec versions version plugins pyenv.d rbenv.d completions installs"
_VENVS = (".venv", "venv", "env", ".env")
_PYTHON = re.compile(r"python3\.\d+t?")


def add(draft: Draft, system_dirs: list[str]) -> None:
    def is_system(path: str) -> bool:
        return any(within(path, directory) for directory in system_dirs)

    venvs = [f"{draft.workspace}/{name}/bin" for name in _VENVS]
    for entry in dict.fromkeys(draft.host.search_path()):
        directory = draft.host.resolve(entry)
        if not directory.is_dir:
            continue
        if not draft.is_trusted(directory):
            venvs.append(entry)
            if not _is_granted(draft, directory.path):
                draft.accepts(directory, f"{entry}, on PATH,")
        elif entry.endswith("/shims"):
            _offer_parts(draft, os.path.dirname(entry), _MANAGER_PARTS)
        else:
            for name in _TOOLS.split():
                tool = draft.host.resolve(f"{entry}/{name}")
                if tool.is_program and not (is_system(tool.path) and is_system(directory.path)):
                    _add_tool(draft, f"{entry}/{name}", tool)
    for directory_name in venvs:
        _add_behind_venv(draft, draft.host.resolve(f"{directory_name}/python"))


def _is_granted(draft: Draft, path: str) -> bool:
    return any(rule.rank == Rank.READ and within(path, rule.path) for rule in draft.rules)


def _offer_parts(draft: Draft, root: str, parts: str) -> None:
    for part in parts.split():
        draft.offer(f"{root}/{part}", _WHY)


def _is_shared(draft: Draft, prefix: str) -> bool:
    """Whether `prefix` holds much besides one toolchain, as ~ and ~/.local do."""
    return within(f"{draft.host.home}/.local", prefix) or prefix == "/usr"


def _add_tool(draft: Draft, name: str, tool: Resolved) -> None:
    if not draft.accepts(tool, name):
        return
    draft.offer(name, _WHY)
    for directory in {os.path.dirname(name), os.path.dirname(tool.path)}:
        prefix = os.path.dirname(directory)
        if directory.endswith("/bin") and not _is_shared(draft, prefix):
            _offer_parts(draft, prefix, _PREFIX_PARTS)
            if name.endswith("/go"):
                _offer_parts(draft, prefix, _GO_PARTS)
    if name.endswith("/cargo"):
        rustup = draft.host.variable("RUSTUP_HOME") or f"{draft.host.home}/.rustup"
        _offer_parts(draft, os.path.abspath(rustup), "toolchains settings.toml update-hashes")
        if draft.host.variable("RUSTUP_HOME"):
            draft.variables["RUSTUP_HOME"] = rustup


def _add_behind_venv(draft: Draft, python: Resolved) -> None:
    """The venv's link is hostile, so its target must prove to be a Python installation."""
    directory, name = os.path.split(python.path)
    prefix = os.path.dirname(directory)
    if not (python.is_program and _PYTHON.fullmatch(name) and directory.endswith("/bin")):
        return
    if not draft.host.resolve(f"{prefix}/lib/{name}/os.py").is_file:
        return
    if _is_granted(draft, prefix) and draft.is_tainted(python.path):
        return
    if not draft.accepts(python._replace(links=()), python.path):
        return
    if any(within(prefix, draft.host.resolve(place).path) for place in secrets.locations(draft)):
        return
    shared = _is_shared(draft, prefix)
    _offer_parts(draft, prefix, f"bin/{name} lib/{name}" if shared else "bin lib lib64 include")
    draft.links.update(link for link in python.links if not draft.is_tainted(link[0]))
