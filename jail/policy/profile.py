"""The profile: everything that a jail grants, after `extends` and the options are applied."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from jail import places
from jail.errors import ProfileError
from jail.policy import profile_files, schema, values
from jail.policy.values import Credential as Credential, RequestTable as RequestTable

_CHECKS: dict[str, Callable[[Any], Any]] = {key.field: key.check for key in schema.KEYS.values()}
_CHECKS |= {
    "name": values.prose,
    "sources": values.list_of(values.path),
    "env_set": values.variable_pairs,
}
_MAY_BE_NONE = frozenset(
    {"mount_at", "image", "image_user", "allow_exec"}
    | {key.field for name, key in schema.KEYS.items() if name.startswith("limits.")}
)


@dataclass(frozen=True, kw_only=True)
class Profile:
    """An immutable, fully resolved profile. Make one with `Profile.load`.

    The defaults grant nothing but a read-only workspace. A limit of None is lifted. However it
    is made, each field is checked as in a profile file, and a bad one raises ProfileError.
    """

    name: str = "unnamed"
    sources: tuple[str, ...] = ()
    description: str = ""
    require: tuple[str, ...] = ()

    workspace_mode: str = "read"
    protect: tuple[str, ...] = ()
    mount_at: str | None = None
    checkpoint: bool = False

    image: str | None = None
    root: bool = False
    image_user: str | None = None

    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    read_optional: tuple[str, ...] = ()
    write_optional: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()
    hide: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    toolchains: bool = False
    home: str = "private"
    tools: tuple[str, ...] = ()
    settings: tuple[str, ...] = ("git",)
    hide_dotenv: bool = True
    etc: tuple[tuple[str, str], ...] = ()

    allow_exec: tuple[str, ...] | None = ()
    spawn: bool = True

    env_keep: tuple[str, ...] = ()
    env_set: tuple[tuple[str, str], ...] = ()

    timeout: float | None = 60.0
    memory: int | None = 512 << 20
    cpus: float | None = 1.0
    processes: int | None = 64
    open_files: int | None = 1024
    file_size: int | None = 256 << 20
    disk: int | None = None
    tmp_size: int | None = 128 << 20
    max_output: int | None = 1 << 20

    allow_syscalls: tuple[str, ...] = ()
    deny_syscalls: tuple[str, ...] = ()

    allow_hosts: tuple[str, ...] = ()
    deny_hosts: tuple[str, ...] = ()
    ports: tuple[int, ...] = ()
    publish: tuple[int | str, ...] = ()
    ask: bool = False
    ssh_agent: bool = False
    credentials: tuple[Credential, ...] = ()
    requests: tuple[RequestTable, ...] = ()
    ask_before_push: bool = False

    clipboard: bool = False

    audit_files: bool = False
    audit_output: bool = True

    def __post_init__(self) -> None:
        for field, check in _CHECKS.items():
            value = getattr(self, field)
            if value is getattr(Profile, field) or (value is None and field in _MAY_BE_NONE):
                continue
            try:
                object.__setattr__(self, field, check(value))
            except ValueError as error:
                raise ProfileError(f"Profile.{field}: {error}") from None

    def check_ports(self) -> None:
        """Raises ProfileError for a forwarded port that has another use too."""
        for port in set(self.ports) & {own for _, own in self.published_ports}:
            raise ProfileError(f"port {port} cannot be both allowed and published")
        for port in filter(self.has_rules_on_loopback, self.ports):
            raise ProfileError(
                f"port {port} is forwarded unread, so the rules for its requests could not hold; "
                f"use --allow-host localhost:{port}, and leave out --allow-port (network.ports)"
            )

    def has_rules_on_loopback(self, port: int) -> bool:
        for host in (host for table in self.requests for host in table.hosts):
            from jail.policy.hosts import Destination, Pattern  # `ipaddress` is slow to load.

            for name in ("localhost", "127.0.0.1"):
                if Pattern.parse(host).matches(Destination(name, port), denying=True):
                    return True
        return False

    @property
    def reachable(self) -> tuple[str, ...]:
        """The allowed hosts. Naming one for a credential or for its requests allows it too."""
        named = [each.hosts for each in self.credentials] + [each.hosts for each in self.requests]
        return self.allow_hosts + tuple(host for hosts in named for host in hosts)

    @property
    def has_root(self) -> bool:
        """Whether the jail has root and the image's other users, whoever runs its commands."""
        return self.root or self.image_user is not None

    @property
    def reads_tls(self) -> bool:
        """Whether the proxy may have to. An answer can be "downloads only"."""
        return bool(self.credentials or self.requests or self.ask)

    @property
    def readable(self) -> tuple[str, ...]:
        return self.read + self.read_optional

    @property
    def writable(self) -> tuple[str, ...]:
        return self.write + self.write_optional

    @property
    def has_host_workspace(self) -> bool:
        return self.workspace_mode not in ("none", "scratch")

    @property
    def has_lasting_home(self) -> bool:
        return self.home != "private"

    @property
    def identity(self) -> str:
        """The name that finds this profile, or else its file. Any file could be `claude.toml`."""
        by_name = not self.sources or os.path.dirname(self.sources[-1]) in places.profile_dirs()
        return self.name if by_name else self.sources[-1]

    @property
    def home_key(self) -> str:
        """In one workspace, the jails with equal keys have the same home."""
        return f"project of {self.identity}" if self.home == "project" else self.home

    @property
    def published_ports(self) -> tuple[tuple[int, int], ...]:
        """Each entry of `publish` as the host's port and the jail's."""
        entries = (str(entry).split(":") for entry in self.publish)
        return tuple((int(ports[0]), int(ports[-1])) for ports in entries)

    @property
    def has_network(self) -> bool:
        return bool(self.reachable or self.ask or self.ports or self.publish)

    @classmethod
    def load(cls, name_or_path: str | os.PathLike[str]) -> "Profile":
        """Load a profile by name or from a file. Raises ProfileError."""
        return _stacked(profile_files.read(name_or_path))


@functools.lru_cache(maxsize=64)
def _stacked(files: tuple[profile_files.ProfileFile, ...]) -> Profile:
    profile = Profile()
    for path, changes in files:
        name = os.path.basename(path).removesuffix(".toml")
        profile = updated(profile, dict(changes, name=name, sources=(path,)))
    return profile


def updated(profile: Profile, changes: Mapping[str, Any]) -> Profile:
    """Lay checked values over a profile: lists add to its lists, other values replace.

    `settings = []` replaces too, or nothing could keep the user's own settings out.
    """
    merged: dict[str, Any] = {}
    for field, new in changes.items():
        old = getattr(profile, field)
        adds = (
            isinstance(old, tuple) and isinstance(new, tuple) and (field, new) != ("settings", ())
        )
        merged[field] = old + new if adds else new
    return replace(profile, **merged) if merged else profile
