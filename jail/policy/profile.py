"""The profile: everything that a jail grants, after `extends` and the options are applied."""

import os
from dataclasses import dataclass
from typing import NamedTuple


class Credential(NamedTuple):
    env: str
    hosts: tuple[str, ...]
    file: str | None = None

    @property
    def placeholder(self) -> str:
        return f"jail-placeholder-{self.env}-value"


@dataclass(frozen=True, kw_only=True)
class Profile:
    """An immutable, fully resolved profile. Make one with `Profile.load`.

    The defaults grant nothing but a read-only workspace. A limit of None is lifted.
    """

    name: str = "unnamed"
    sources: tuple[str, ...] = ()
    description: str = ""
    require: tuple[str, ...] = ()

    workspace_mode: str = "read"
    protect: tuple[str, ...] = ()
    mount_at: str | None = None

    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    hide: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    toolchains: bool = False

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
    tmp_size: int | None = 128 << 20
    max_output: int | None = 1 << 20

    allow_syscalls: tuple[str, ...] = ()
    deny_syscalls: tuple[str, ...] = ()

    allow_hosts: tuple[str, ...] = ()
    deny_hosts: tuple[str, ...] = ()
    ports: tuple[int, ...] = ()
    publish: tuple[int, ...] = ()
    ask: bool = False
    credentials: tuple[Credential, ...] = ()

    audit_files: bool = False
    audit_output: bool = True

    @property
    def reachable(self) -> tuple[str, ...]:
        """The allowed hosts. Naming one for a credential allows it too."""
        return self.allow_hosts + tuple(host for c in self.credentials for host in c.hosts)

    @property
    def has_network(self) -> bool:
        return bool(self.reachable or self.ask or self.ports or self.publish)

    @classmethod
    def load(cls, name_or_path: str | os.PathLike[str]) -> "Profile":
        """Load a profile by name or from a file. Raises ProfileError."""
        from jail.policy.loading import load

        return load(name_or_path)
