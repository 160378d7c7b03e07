"""What the user's settings for git and for package registries ask of the proxy."""

from typing import NamedTuple


class Login(NamedTuple):
    """A header that the proxy adds to downloads from one server. It allows no host."""

    host: str
    port: int
    path: str  # Among a server's logins, the one with the longest matching path is used.
    header: str
    value: str
    masked: tuple[str, ...]  # What is kept out of answers.
    placeholder: str  # For clients that insist on a token of their own.

    def __repr__(self) -> str:
        return f"Login({self.host!r}, {self.port}, {self.path!r})"


class Registries(NamedTuple):
    """A planner adds this fact before `add_defaults`."""

    logins: tuple[Login, ...] = ()  # Of two with the same path, the later one wins.
    authorities: tuple[str, ...] = ()  # Texts that hold certificates.


class GitRemotes(tuple[str, ...]):
    """Git's planner names the URLs of the workspace's remotes."""
