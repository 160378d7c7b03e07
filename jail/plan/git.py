"""Git: commits work, while everything that makes the host's git run a program stays read-only."""

import os
import re
from collections.abc import Iterator

from jail.plan import grants, programs
from jail.plan.draft import Draft
from jail.plan.host import Account
from jail.plan.rules import Rank, ancestors, within

_WHY = "the host's git runs what it says"
_PROTECTED = ("config", "config.worktree", "hooks", "commondir", "gitdir")
_MAX_NESTED = 64
_REDIRECT = re.compile(rb'^\s*(hookspath|path)\s*=\s*"?([^"\r\n;#\0]+)', re.I | re.M)
_WORK_TREE = re.compile(rb'^\s*worktree\s*=\s*"?([^"\r\n;#\0]+)', re.I | re.M)
# The user's settings that shape a commit and run nothing. Credential helpers are not among them.
_SETTINGS = r"^(user\.(name|email)|init\.defaultbranch|core\.(autocrlf|eol|excludesfile))$"


def add(draft: Draft, mode: str, account: Account) -> list[str]:
    """Returns the git directories that the jail can write."""
    dot_git = f"{draft.workspace}/.git"
    found = draft.host.resolve(dot_git)
    own = [dot_git] if found.is_dir else _add_linked(draft, dot_git, mode, account)
    directories = [nested for top in own for nested in _with_nested(draft, top)]
    if mode == "stage":  # Nothing reaches the host unreviewed, so these are flagged instead.
        for path in (path for each in directories for path in _executed_from(draft, each)):
            if within(real := draft.host.resolve(path).path, draft.workspace):
                draft.executed.append(os.path.relpath(real, draft.workspace))
        return []
    draft.restrict(dot_git, "pin" if found.is_dir else "protect", _WHY, Rank.SAFEGUARD)
    for directory in directories:
        for path in _executed_from(draft, directory):
            draft.restrict(path, "protect", _WHY, Rank.SAFEGUARD)
    return own if mode == "write" else []


def _with_nested(draft: Draft, top: str) -> list[str]:
    """`top`, and the git directories of its worktrees and submodules."""
    found, pending = [top], [f"{top}/worktrees", f"{top}/modules"]
    for directory in pending:
        for name in draft.host.names(directory, 2 * _MAX_NESTED):
            path = f"{directory}/{name}"
            if any(draft.host.resolve(f"{path}/{part}").is_file for part in ("HEAD", *_PROTECTED)):
                found.append(path)
                path += "/modules"
            pending.append(path)
        if len(found) > _MAX_NESTED or len(pending) > 2 * _MAX_NESTED:
            for container in pending[:2]:  # Too many to protect one by one.
                draft.restrict(container, "protect", _WHY, Rank.SAFEGUARD)
            return [top]
    return found


def _executed_from(draft: Draft, directory: str) -> Iterator[str]:
    yield from (f"{directory}/{name}" for name in _PROTECTED)
    hooks, configs = [f"{directory}/hooks"], [f"{directory}/config", f"{directory}/config.worktree"]
    for config in configs:
        for match in _REDIRECT.finditer(draft.host.read(config, 1 << 20)):
            named = os.fsdecode(match[2].strip())
            is_hooks = match[1].lower() == b"hookspath"
            from_here = not (is_hooks or named.startswith("~"))
            path = (
                os.path.join(os.path.dirname(config), named) if from_here else draft.locate(named)
            )
            listed = hooks if is_hooks else configs
            if draft.host.resolve(path).path != draft.workspace and len(listed) < _MAX_NESTED:
                listed.append(path)
                yield path
    for place in hooks:  # A hook is often a link into the work tree.
        names = draft.host.names(place, _MAX_NESTED)
        yield from (f"{place}/{name}" for name in names if not name.endswith(".sample"))


def _pointer(draft: Draft, file: str, prefix: bytes = b"") -> str:
    text = draft.host.read(file, 4096).removeprefix(prefix).strip().partition(b"\0")[0]
    return draft.host.resolve(os.path.join(os.path.dirname(file), os.fsdecode(text))).path


def _add_linked(draft: Draft, dot_git: str, mode: str, account: Account) -> list[str]:
    """A `.git` file earns a grant only if the repository that it names points back at it."""
    if not draft.host.read(dot_git, 4096).startswith(b"gitdir:"):
        return []
    private = _pointer(draft, dot_git, b"gitdir:")
    if draft.is_tainted(private):
        return [private]  # Already writable, so it needs protection and no grant.
    if os.path.basename(os.path.dirname(private)) == "worktrees":
        common = os.path.dirname(os.path.dirname(private))
        points_back = _pointer(draft, f"{private}/gitdir") == dot_git
    else:  # A submodule.
        common, match = private, _WORK_TREE.search(draft.host.read(f"{private}/config"))
        tree = os.path.join(private, os.fsdecode(match[1].strip())) if match else "/"
        points_back = draft.host.resolve(tree).path == draft.workspace
    found, access = draft.host.resolve(common), "write" if mode == "write" else "read"
    is_repository = draft.host.resolve(f"{common}/objects").is_dir
    if not (points_back and is_repository) or grants.exposure(draft, found, account, access):
        draft.warnings.append(f"{dot_git} names {private}, which does not point back: not granted")
        return []
    draft.grant(found, access, "the repository of this worktree", Rank.SYSTEM)
    draft.tainted += [common] if access == "write" else []
    return [common]


def enclosing_repository(draft: Draft) -> str | None:
    if draft.host.resolve(f"{draft.workspace}/.git").mode:
        return None
    above = ancestors(draft.workspace)
    return next((path for path in above if draft.host.resolve(f"{path}/.git").mode), None)


def add_identity(draft: Draft) -> None:
    """Pass on who the user is, from their global configuration, as the jail's system one."""
    settings = _global_settings(draft)
    ignore = settings.pop("core.excludesfile", f"{draft.host.config_home}/git/ignore")
    found = draft.host.resolve(draft.locate(ignore))
    if draft.is_trusted(found) and (patterns := draft.host.read(found.path)):
        draft.files["/etc/gitignore"] = os.fsdecode(patterns)
        settings["core.excludesfile"] = "/etc/gitignore"
    lines = []
    for key, value in settings.items():
        quoted = value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
        lines.append('[{}]\n\t{} = "{}"\n'.format(*key.split("."), quoted))
    draft.files["/etc/gitconfig"] = "".join(lines)


def _global_settings(draft: Draft) -> dict[str, str]:
    host = draft.host
    named = host.variable("GIT_CONFIG_GLOBAL")
    files = [named] if named else [f"{host.config_home}/git/config", f"{host.home}/.gitconfig"]
    files = [file for file in files if file.startswith("/") and host.read(file)]
    git = next(programs.which(draft, "git", programs.trusted_path(draft)), None)
    if not files or git is None:
        return {}
    import subprocess

    settings: dict[str, str] = {}
    for file in files:
        # Run in the workspace so that includeIf applies; `--file` reads no other configuration.
        command = [git[1].path, "config", "--file", file, "--includes", "-z", "--get-regexp"]
        try:
            output = subprocess.run(
                [*command, _SETTINGS],
                cwd=draft.workspace,
                env={"HOME": host.home},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=2,
            ).stdout
        except (OSError, subprocess.TimeoutExpired):
            continue
        pairs = (entry.partition("\n") for entry in os.fsdecode(output).split("\0") if entry)
        settings |= {key: value for key, _, value in pairs}
    return settings
