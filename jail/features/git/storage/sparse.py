"""Which files a checkout has, and giving that choice to the host's git."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jail.features.git.storage import layout, planted
from jail.features.git.storage.layout import Place
from jail.features.git.storage.running import configure, parse_settings
from jail.features.git.storage.settings import Settings, is_format, is_true
from jail.features.git.storage.setup import name_for

OWN_SETTINGS, PATTERNS = "config.worktree", "info/sparse-checkout"
SWITCHES = ("core.sparsecheckout", "core.sparsecheckoutcone", "index.sparse")
EXTENSION = "extensions.worktreeconfig"  # Without it, git does not read `OWN_SETTINGS`.
MAINS_OWN = ("core.bare", "core.worktree")  # With it, these would hold for all worktrees.
MOST_BYTES = 1 << 24


class Sparse(NamedTuple):
    """A full checkout has neither."""

    switches: tuple[str, ...] = ()  # Those of `SWITCHES` that are on.
    patterns: bytes = b""

    @classmethod
    def of(cls, values: Mapping[str, str], patterns: bytes | None) -> "Sparse":
        switches = tuple(key for key in SWITCHES if is_true(values.get(key, "")))
        return cls(switches, patterns or b"") if SWITCHES[0] in switches else cls()

    @property
    def settings(self) -> Settings:
        return [(key, str(key in self.switches).lower()) for key in SWITCHES]

    @property
    def version(self) -> str:
        return name_for(*self)

    @property
    def text(self) -> bytes:
        """For a review."""
        return "".join(f"# {key} = true\n" for key in self.switches).encode() + self.patterns

    def give_to_host(self, place: Place) -> None:
        """Not by `git sparse-checkout`, which would also add and remove files."""
        configure_worktree(place, {key: [value] for key, value in self.settings})
        if self.switches:
            place.host.write(PATTERNS, self.patterns)


def shapes_checkout(key: str) -> bool:
    return is_format(key) or key in SWITCHES


def configure_worktree(place: Place, values: Mapping[str, Sequence[str]]) -> None:
    """As `git config --worktree` does on the host."""
    common = place._replace(path=layout.common_dir_of(place.path))
    planted.refuse_links(common)
    turn_extension_on(common)
    for key in values:
        configure(place.setup, f"{place.path}/{OWN_SETTINGS}", key, values[key])


def turn_extension_on(common: Place) -> None:
    """As `git sparse-checkout` does."""
    given, file = common.setup, f"{common.path}/config"
    shared = dict(parse_settings(given, common.host.read("config", MOST_BYTES) or b""))
    if is_true(shared.get(EXTENSION, "")):
        return
    moved = [key for key in MAINS_OWN if is_true(shared.get(key, ""))]
    for key in moved:
        configure(given, f"{common.path}/{OWN_SETTINGS}", key, [shared[key]])
    configure(given, file, EXTENSION, ["true"])
    for key in moved:
        configure(given, file, key, [])
