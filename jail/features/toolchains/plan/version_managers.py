"""What a version manager needs in order to choose the version that it chooses outside."""

import os
import re
import tomllib
from collections.abc import Iterator

from jail.features.toolchains.plan.installations import Installations
from jail.plan.draft import Draft
from jail.plan.rules import Access, Rank, Rule, ancestors, within

_SHIM_PARTS = "shims bin lib libexec versions version plugins pyenv.d rbenv.d completions installs"
_VOLTA_PARTS = "bin tools/image tools/user tools/shared tools/inventory layout.v3 layout.v4"
_PNPM_PARTS = "global .tools nodejs"
_RUSTUP_PARTS = "toolchains settings.toml update-hashes"
_VERSION_FILES = ".tool-versions .python-version .ruby-version .node-version .nvmrc .go-version"
_RUST_FILES = "rust-toolchain rust-toolchain.toml"
_MISE_FILES = """
mise.toml .mise.toml mise.local.toml .mise.local.toml mise/config.toml .mise/config.toml
.config/mise.toml .config/mise/config.toml
"""
_MISE_COPY = "mise's versions, without its other settings"
_MISE_GLOBAL = "/etc/mise-tools.toml"
_MISE_SETTING = "idiomatic_version_file_enable_tools"
_CHOICES = "PYENV_VERSION RBENV_VERSION NODENV_VERSION GOENV_VERSION RUSTUP_TOOLCHAIN GOTOOLCHAIN"
_HOMES = {"JAVA_HOME": "bin/java", "GOROOT": "bin/go", "CONDA_PREFIX": "bin/python"}
_ROOTS = ("ASDF_DIR", "ASDF_DATA_DIR", "MISE_DATA_DIR", "VOLTA_HOME", "RUSTUP_HOME")
_OWN = ("MISE_GLOBAL_CONFIG_FILE", "MISE_TRUSTED_CONFIG_PATHS")


def may_set(name: str) -> bool:
    """Whether this module can put the variable into a jail."""
    fixed = (*_CHOICES.split(), *_HOMES, *_ROOTS, *_OWN)
    return name in fixed or re.fullmatch(r"(ASDF|MISE)_\w+_VERSION", name) is not None


def add(installations: Installations, directories: list[str]) -> None:
    """`directories` are those on PATH that no jail could write."""
    draft, host = installations.draft, installations.draft.host
    for directory in directories:
        root = os.path.dirname(directory)
        if directory.endswith("/shims") and _is_manager(installations, root):
            _add_shims(installations, root)
        elif host.resolve(f"{directory}/volta-shim").is_program:
            installations.offer_parts(root, _VOLTA_PARTS)
            _pass_root(draft, "VOLTA_HOME", root, f"{host.home}/.volta")
        elif directory.endswith("/pnpm"):
            installations.offer_parts(directory, _PNPM_PARTS)
    if any(host.resolve(f"{directory}/cargo").is_program for directory in directories):
        _add_rustup(installations)
    for name in _CHOICES.split():
        _pass(draft, name)
    for name, program in _HOMES.items():
        if (root := host.variable(name) or "").startswith("/"):
            installations.add_program(f"{root}/{program}")
            _pass(draft, name)  # Even if that is not granted: a failure beats another version.


def _is_manager(installations: Installations, root: str) -> bool:
    """Each keeps what it has installed beside its shims."""
    stores = (installations.draft.host.resolve(f"{root}/{n}") for n in ("versions", "installs"))
    return any(store.is_dir for store in stores) and not installations.is_shared(root)


def _pass(draft: Draft, name: str) -> None:
    if value := draft.host.variable(name):
        draft.variables[name] = value


def _pass_root(draft: Draft, name: str, root: str, default: str) -> None:
    """The default is reached through the jail's home, where the manager can also write."""
    if root != default:
        _pass(draft, name)


def _add_rustup(installations: Installations) -> None:
    draft = installations.draft
    root = draft.host.variable("RUSTUP_HOME") or f"{draft.host.home}/.rustup"
    installations.offer_parts(os.path.abspath(root), _RUSTUP_PARTS)
    _pass(draft, "RUSTUP_HOME")
    _offer_above_workspace(installations, _RUST_FILES)


def _add_shims(installations: Installations, root: str) -> None:
    draft, host = installations.draft, installations.draft.host
    installations.offer_parts(root, _SHIM_PARTS)
    _offer_above_workspace(installations, _VERSION_FILES)
    for version in host.names(f"{root}/versions"):  # One can be a link to an installation.
        if host.resolve(f"{root}/versions/{version}").links:
            for program in ("python", "ruby", "node"):
                installations.add_program(f"{root}/versions/{version}/bin/{program}")
    is_mise = root.endswith("/mise") or root == host.variable("MISE_DATA_DIR")
    for tool in host.names(f"{root}/installs"):
        manager = "MISE" if is_mise else "ASDF"
        _pass(draft, f"{manager}_{tool.upper().replace('-', '_')}_VERSION")
    if is_mise:
        _add_mise(draft, root)
    elif host.resolve(f"{root}/installs").is_dir:
        _pass(draft, "ASDF_DIR")
        _pass_root(draft, "ASDF_DATA_DIR", root, f"{host.home}/.asdf")


def _offer_above_workspace(installations: Installations, names: str) -> None:
    """These files hold only versions, and a manager looks for them in every directory above."""
    draft = installations.draft
    for directory in dict.fromkeys([*ancestors(draft.workspace), draft.host.home]):
        for name in names.split():
            if draft.host.resolve(f"{directory}/{name}").is_file:
                installations.offer(f"{directory}/{name}")


def _add_mise(draft: Draft, root: str) -> None:
    """mise's settings can hold secrets under [env], so the jail gets copies with only versions."""
    host = draft.host
    config = f"{host.config_home}/mise"
    own = os.path.abspath(host.variable("MISE_GLOBAL_CONFIG_FILE") or f"{config}/config.toml")
    parts = [f"{config}/conf.d/{name}" for name in host.names(f"{config}/conf.d")]
    sources = [*(part for part in parts if part.endswith(".toml")), own]
    draft.files[_MISE_GLOBAL] = _only_versions(draft, sources)
    trusted = [draft.workspace]
    for directory in ancestors(draft.workspace):
        for path in (f"{directory}/{name}" for name in _MISE_FILES.split()):
            if path == own or not host.resolve(path).is_file:
                continue
            trusted.append(directory)
            if not any(within(path, rule.path) for rule in draft.rules_in_place if rule.origin):
                draft.files[path] = _only_versions(draft, [path])
                draft.rules.append(Rule(path, Access.READ, _MISE_COPY, Rank.SYSTEM, is_dir=False))
    draft.variables["MISE_GLOBAL_CONFIG_FILE"] = _MISE_GLOBAL
    draft.variables["MISE_TRUSTED_CONFIG_PATHS"] = ":".join(dict.fromkeys(trusted))
    if root != f"{host.home}/.local/share/mise":
        draft.variables["MISE_DATA_DIR"] = root


def _only_versions(draft: Draft, paths: list[str]) -> str:
    tools: dict[str, list[str]] = {}
    enabled: list[str] = []
    for path in paths:
        found = draft.host.resolve(path)
        if not found.is_file or not draft.accepts(found, path):
            continue
        try:
            document = tomllib.loads(draft.host.read(path).decode())
            tools |= {name: list(_versions(v)) for name, v in document.get("tools", {}).items()}
            enabled += _versions(document.get("settings", {}).get(_MISE_SETTING))
        except (ValueError, AttributeError):
            draft.warnings.append(f"{path} is malformed, so mise's shims may run other versions")
    import json

    lines = [f"{json.dumps(name)} = {json.dumps(versions)}" for name, versions in tools.items()]
    if enabled:
        lines += ["[settings]", f"{_MISE_SETTING} = {json.dumps(enabled)}"]
    return "\n".join(["[tools]", *lines, ""])


def _versions(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _versions(value.get("version"))
    elif isinstance(value, list):
        for item in value:
            yield from _versions(item)
