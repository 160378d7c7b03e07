"""The keys of the profile format, and how a value is checked, merged and written back."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from jail.errors import ProfileError
from jail.policy import syscalls, values
from jail.text import show_duration

VERSION = 1
SETTINGS = ("git", "packages", "claude", "codex", "gemini")  # The user's own, which can come in.
MAX_ENTRIES = 4096  # Of a list, in one file or option.


class Key(NamedTuple):
    field: str
    check: Callable[[Any], Any]
    show: Callable[[Any], Any] = lambda value: value
    unset: str | None = "none"  # How None is spelled; None leaves the key out.


_paths = values.list_of(values.path)

KEYS = {
    "description": Key("description", values.prose),
    "require": Key("require", values.list_of(values.one_of("cgroup", "landlock", "users"))),
    "workspace.mode": Key(
        "workspace_mode", values.one_of("read", "write", "stage", "scratch", "none")
    ),
    "workspace.checkpoint": Key("checkpoint", values.flag),
    "workspace.protect": Key("protect", values.restrictions),
    "workspace.mount_at": Key("mount_at", values.absolute_path, unset=None),
    "image.name": Key("image", values.text, unset=None),
    "image.user": Key("image_user", values.image_user, unset=None),
    "image.root": Key("root", values.flag),
    "files.read": Key("read", _paths),
    "files.write": Key("write", _paths),
    "files.read_optional": Key("read_optional", _paths),
    "files.write_optional": Key("write_optional", _paths),
    "files.mounts": Key("mounts", values.list_of(values.mount)),
    "files.hide": Key("hide", values.restrictions),
    "files.devices": Key("devices", values.list_of(values.absolute_path)),
    "files.toolchains": Key("toolchains", values.flag),
    "files.home": Key("home", values.home_name),
    "files.tools": Key("tools", values.list_of(values.program_name)),
    "files.settings": Key("settings", values.list_of(values.one_of(*SETTINGS))),
    "files.hide_dotenv": Key("hide_dotenv", values.flag),
    "files.etc": Key("etc", values.etc_files, dict),
    "exec.allow": Key("allow_exec", values.programs, unset="any"),
    "exec.spawn": Key("spawn", values.flag),
    "env.keep": Key("env_keep", values.list_of(values.variable_name)),
    "env.set": Key("env_set", values.variables, dict),
    "limits.timeout": Key("timeout", values.duration, show_duration),
    "limits.memory": Key("memory", values.size(8 << 20), values.show_size),
    "limits.cpus": Key("cpus", values.cpus),
    "limits.processes": Key("processes", values.count(1)),
    "limits.open_files": Key("open_files", values.count(8)),
    "limits.file_size": Key("file_size", values.size(1), values.show_size),
    "limits.disk": Key("disk", values.size(1 << 20), values.show_size),
    "limits.tmp_size": Key("tmp_size", values.size(4096), values.show_size),
    "limits.max_output": Key("max_output", values.size(1), values.show_size),
    "syscalls.allow": Key("allow_syscalls", values.list_of(syscalls.grantable)),
    "syscalls.deny": Key("deny_syscalls", values.list_of(syscalls.deniable)),
    "network.allow": Key("allow_hosts", values.list_of(values.host)),
    "network.deny": Key("deny_hosts", values.list_of(values.host)),
    "network.ports": Key("ports", values.list_of(values.port)),
    "network.publish": Key("publish", values.list_of(values.published_port)),
    "network.ask": Key("ask", values.flag),
    "network.ssh_agent": Key("ssh_agent", values.flag),
    "network.credentials": Key(
        "credentials", values.list_of(values.credential), values.show_tables
    ),
    "network.requests": Key("requests", values.list_of(values.request_table), values.show_tables),
    "network.ask_before_push": Key("ask_before_push", values.flag),
    "terminal.clipboard": Key("clipboard", values.flag),
    "audit.files": Key("audit_files", values.flag),
    "audit.output": Key("audit_output", values.flag),
}
_TABLES = dict.fromkeys(key.partition(".")[0] for key in KEYS if "." in key)


def flatten(document: Mapping[str, Any], origin: str) -> Iterator[tuple[str, Any]]:
    """Yield each dotted key of a parsed file with its value, refusing unknown ones."""
    for name, value in document.items():
        if name not in _TABLES:
            yield _known(name, origin), value
        elif isinstance(value, dict):
            yield from ((_known(f"{name}.{key}", origin), item) for key, item in value.items())
        else:
            raise ProfileError(f"{origin}: {name} must be a table: write [{name}]")


def _known(key: str, origin: str) -> str:
    if key in KEYS:
        return key
    misplaced = [valid for valid in KEYS if valid.endswith("." + key.rpartition(".")[2])]
    near = values.nearest(key, misplaced or [*KEYS, *_TABLES, "version", "extends"])
    raise ProfileError(f"{origin}: unknown key {values.shown(key)}; did you mean {near!r}?")


def checked(check: Callable[[Any], Any], value: Any, origin: str) -> Any:
    if isinstance(value, list | tuple | set | frozenset) and len(value) > MAX_ENTRIES:
        raise ProfileError(f"{origin}: a list holds at most {MAX_ENTRIES} entries")
    try:
        return check(value)
    except ValueError as error:
        raise ProfileError(f"{origin}: {error}") from None


def to_document(profile: object) -> dict[str, Any]:
    """Each dotted key of a Profile, with its value as a file would spell it."""
    spelled = {
        name: key.unset if (value := getattr(profile, key.field)) is None else key.show(value)
        for name, key in KEYS.items()
    }
    return {name: value for name, value in spelled.items() if value is not None}


def to_toml(document: Mapping[str, Any]) -> str:
    """Write dotted keys as a profile file."""
    tables = {"": [f"version = {VERSION}"]}
    for name, value in document.items():
        table, _, key = name.rpartition(".")
        tables.setdefault(table, [f"[{table}]"]).append(f"{key} = {_toml(value)}")
    return "\n\n".join("\n".join(lines) for lines in tables.values()) + "\n"


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    import json

    literal = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in literal)
