"""Where each package manager keeps its settings, and how to stop its downloads.

Every launch loads this, so it parses nothing. Lists of files have the weakest first.
"""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from jail.plan.planner import JailDraft
from jail.plan.rules import ancestors
from jail.plan.system import HOME
from jail.protocol.spec import OWN_FILES

COPIES = f"{OWN_FILES}/packages"
MAVEN_SETTINGS = f"{HOME}/.m2/settings.xml"
_NO_DIRECTORY = f"file://{COPIES}/stopped-by-jail"
_NO_SERVER = "https://stopped-by-jail.invalid/"
GO_KEYS = ("GOPROXY", "GOSUMDB", "GOPRIVATE", "GONOPROXY", "GONOSUMDB", "GOINSECURE", "GOVCS")


class Tool(NamedTuple):
    name: str
    module: str
    prefixes: tuple[str, ...]  # Of its variables.
    files: Callable[
        [JailDraft], list[str]
    ]  # If none is there, and no variable, it has no settings.
    signs: str  # A pattern for the words by which a failed command shows that it ran the tool.
    stop: dict[str, str]  # The variables that keep it from downloading, and files by their paths.


def named(draft: JailDraft, *variables: str) -> str | None:
    """The path in the first of these that is set."""
    value = next(filter(None, map(draft.host.variable, variables)), None)
    return value and os.path.normpath(draft.locate(value))


def _program(draft: JailDraft, name: str) -> str | None:
    on_path = (draft.host.resolve(f"{entry}/{name}") for entry in draft.host.search_path())
    return next((f.path for f in on_path if f.is_program and draft.is_trusted(f)), None)


def installation(draft: JailDraft, program: str) -> str | None:
    """The directory above the `bin` that holds the real program."""
    path = _program(draft, program)
    return path and os.path.dirname(os.path.dirname(path))


def _above_workspace(draft: JailDraft, name: str) -> list[str]:
    tops = reversed(list(ancestors(draft.workspace))) if draft.profile.has_host_workspace else ()
    return [f"{top.rstrip('/')}/{name}" for top in tops]


def _system_config(draft: JailDraft, name: str) -> list[str]:
    directories = (draft.host.variable("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    return [f"{directory}/{name}" for directory in directories if directory.startswith("/")]


def pnpm_home(draft: JailDraft) -> str:
    return named(draft, "PNPM_CONFIG_HOME") or f"{draft.host.config_home}/pnpm"


def yarn_1_files(draft: JailDraft) -> list[str]:
    system = [f"{node}/etc/yarnrc"] if (node := installation(draft, "node")) else []
    return [*_above_workspace(draft, ".yarnrc"), *system, f"{draft.host.home}/.yarnrc"]


def _npm_files(draft: JailDraft) -> list[str]:
    files = ["/etc/npmrc", f"{draft.host.home}/.npmrc", f"{draft.workspace}/.npmrc"]
    files += (f"{pnpm_home(draft)}/{name}" for name in ("rc", "auth.ini", "config.yaml"))
    if node := installation(draft, "node"):
        files.append(f"{node}/etc/npmrc")
    return files + yarn_1_files(draft)


def yarn_files(draft: JailDraft) -> list[str]:
    return [f"{draft.host.home}/.yarnrc.yml", *_above_workspace(draft, ".yarnrc.yml")]


def pip_files(draft: JailDraft) -> list[str]:
    host, chosen = draft.host, named(draft, "PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    system = [*_system_config(draft, "pip/pip.conf"), "/etc/pip.conf"]
    if chosen and host.resolve(chosen).mode:
        return [*system, chosen]
    return [*system, f"{host.home}/.pip/pip.conf", f"{host.config_home}/pip/pip.conf"]


def uv_files(draft: JailDraft) -> list[str]:
    if chosen := named(draft, "UV_CONFIG_FILE"):
        return [chosen]
    if (draft.host.variable("UV_NO_CONFIG") or "").lower() in ("1", "true", "yes", "on"):
        return []
    system = [*_system_config(draft, "uv/uv.toml"), "/etc/uv/uv.toml"]
    return [*_first(draft, system), f"{draft.host.config_home}/uv/uv.toml"]


def uv_logins(draft: JailDraft) -> str:
    data = named(draft, "XDG_DATA_HOME") or f"{draft.host.home}/.local/share"
    return f"{named(draft, 'UV_CREDENTIALS_DIR') or f'{data}/uv/credentials'}/credentials.toml"


def cargo_files(draft: JailDraft, name: str = "config") -> list[str]:
    directories = [named(draft, "CARGO_HOME") or f"{draft.host.home}/.cargo"]
    if name == "config":
        directories += _above_workspace(draft, ".cargo")
    present = (d for d in dict.fromkeys(directories) if draft.host.resolve(d).is_dir)
    return [path for d in present for path in _first(draft, [f"{d}/{name}", f"{d}/{name}.toml"])]


def _first(draft: JailDraft, paths: list[str]) -> list[str]:
    return [path for path in paths if draft.host.resolve(path).is_file][:1]


def go_files(draft: JailDraft) -> list[str]:
    if draft.host.variable("GOENV") == "off":
        return []
    return [named(draft, "GOENV") or f"{draft.host.config_home}/go/env"]


def maven_files(draft: JailDraft) -> list[str]:
    files = [f"{draft.host.home}/.m2/settings.xml"]
    if home := installation(draft, "mvn"):
        # Every Maven comes with this file. As shipped, its one URL is of a mirror that blocks.
        text = draft.host.read(system := f"{home}/conf/settings.xml", 1 << 20)
        live = re.sub(rb"(?s)<!--.*?-->", b"", text)
        if live.count(b"<url>") > live.count(b"<blocked>") or re.search(
            b"<(server|offline)>", live
        ):
            files.insert(0, system)
    return files


_NPM_STOP = {"registry": _NO_SERVER, "offline": "true", "ignore_scripts": "true"}
_NPM_STOP["update_notifier"] = "false"  # It ignores `offline`.
ALL = (
    Tool(
        "npm, pnpm and Yarn 1",
        "npm",
        ("NPM_CONFIG_", "PNPM_CONFIG_", "COREPACK_", "YARN_REGISTRY", "YARN_IGNORE_SCRIPTS"),
        _npm_files,
        "p?npm|npx|yarn|corepack|ERR_PNPM_\\w+",
        {f"{t}_config_{key}": v for t in ("npm", "pnpm") for key, v in _NPM_STOP.items()}
        | {"COREPACK_ENABLE_NETWORK": "0"},
    ),
    Tool(
        "Yarn",
        "yarn",
        ("YARN_",),
        yarn_files,
        "yarn|YN\\d{4}",
        {"YARN_ENABLE_NETWORK": "0", "YARN_ENABLE_SCRIPTS": "0"},
    ),
    Tool(
        "pip",
        "pip",
        ("PIP_",),
        pip_files,
        "pip3?|No matching distribution",
        dict.fromkeys(("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS"), _NO_DIRECTORY),
    ),
    Tool(
        "uv",
        "uv",
        ("UV_",),
        lambda draft: [*uv_files(draft), uv_logins(draft)],
        "uvx?|network was disabled|Network connectivity is disabled",
        {"UV_OFFLINE": "1"},
    ),
    Tool(
        "cargo",
        "cargo",
        ("CARGO_REGISTR", "CARGO_NET_", "CARGO_HTTP_", "CARGO_RESOLVER_"),
        lambda draft: [*cargo_files(draft), *cargo_files(draft, "credentials")],
        "cargo|offline mode",
        {"CARGO_NET_OFFLINE": "true"},
    ),
    Tool(
        "Go",
        "go",
        (*GO_KEYS, "GOFLAGS", "GOAUTH"),
        go_files,
        "go|GOPROXY",
        {"GOPROXY": "off", "GONOPROXY": "none"},
    ),
    Tool(
        "Maven",
        "maven",
        (),
        maven_files,
        "mvnw?|[Mm]aven",
        {
            MAVEN_SETTINGS: "<settings><mirrors><mirror><id>stopped-by-jail</id>"
            f"<mirrorOf>*</mirrorOf><url>{_NO_DIRECTORY}</url></mirror></mirrors></settings>\n"
        },
    ),
)
PREFIXES = tuple(prefix for tool in ALL for prefix in tool.prefixes)
