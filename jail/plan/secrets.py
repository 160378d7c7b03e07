"""Places that stay hidden inside a grant, unless they are granted by exact path."""

import os

from jail import places
from jail.errors import ProfileError
from jail.plan import untrusted
from jail.plan.draft import Draft
from jail.plan.host import Host
from jail.plan.rules import Access, Rank
from jail.policy import profile_files
from jail.policy.profile import Profile

_LOCATIONS = """
~/.ssh ~/.gnupg ~/.aws ~/.azure ~/.kube ~/.docker ~/.netrc ~/.npmrc ~/.pypirc ~/.pgpass
~/.git-credentials ~/.vault-token ~/.password-store ~/.pki ~/.mozilla ~/.thunderbird ~/.Xauthority
~/.bash_history ~/.zsh_history ~/.claude ~/.claude.json ~/.codex ~/.gemini ~/.terraform.d
~/.cargo/credentials ~/.cargo/credentials.toml ~/.gem/credentials ~/.m2/settings.xml
~/.gradle/gradle.properties ~/.cache/huggingface/token ~/.local/share/keyrings
~/.local/share/uv/credentials ~/.config/gh ~/.config/gcloud ~/.config/git/credentials ~/.config/op
~/.config/rclone ~/.config/sops ~/.config/containers/auth.json ~/.config/google-chrome
~/.config/chromium ~/.config/BraveSoftware
/etc/shadow /etc/shadow- /etc/gshadow /etc/gshadow- /etc/sudoers /etc/sudoers.d /etc/ssh
/etc/ssl/private /etc/pki/tls/private /etc/krb5.keytab /etc/credstore /run/credentials /run/secrets
/tmp/.X11-unix
"""
_VARIABLES = ("SSH_AUTH_SOCK", "XAUTHORITY", "CREDENTIALS_DIRECTORY")


def locations(draft: Draft) -> list[str]:
    named = (draft.host.variable(name) or "" for name in _VARIABLES)
    return [*map(draft.locate, _LOCATIONS.split()), *(p for p in named if p.startswith("/"))]


def named_profiles(host: Host) -> list[str]:
    """The real path of each profile that can be used by name."""
    return [host.resolve(path).path for path in profile_files.available().values()]


def named_sources(host: Host, profile: Profile) -> list[str]:
    """The real paths of those of a profile's files that are in the user's or the system's set."""
    directories = set(host.machine.profile_dirs()) - {places.shipped_profiles()}
    return [host.resolve(s).path for s in profile.sources if os.path.dirname(s) in directories]


def refuse_planted_state(draft: Draft) -> None:
    """A jail that had another state directory could have forged this one's stages and records."""
    host = draft.host
    found = host.resolve(host.state_dir)
    if link := draft.planted_link(found):
        raise ProfileError(
            f"jail's state directory leads through the link {link}, which jailed code could have "
            f"made; if you mean {found.path}, set STATE_DIRECTORY to that"
        )
    if tree := untrusted.Record(host, others_only=True).tree_of(found.path):
        raise ProfileError(f"refusing the state directory {found.path}: {untrusted.reason(tree)}")


def add(draft: Draft, *, with_dotenv: bool) -> None:
    """`with_dotenv` is for a jail whose workspace is not searched for secret files."""
    for path in locations(draft):
        draft.restrict(path, Access.HIDE, "a well-known secret location", Rank.SAFEGUARD)
    for path in draft.host.state_dirs:
        draft.restrict(path, Access.HIDE, "jail's own state", Rank.HIDE)
    for path in (f"{draft.host.config_home}/jail", "/etc/jail"):
        draft.restrict(path, Access.PROTECT, "jail's own profiles", Rank.SAFEGUARD)
    # Blank rather than unreadable: `grep -r` and dotenv loaders fail on a file they cannot open.
    # A directory called .env is a virtual environment.
    if with_dotenv and not draft.host.resolve(dotenv := f"{draft.workspace}/.env").is_dir:
        draft.restrict(dotenv, Access.BLANK, "the workspace's .env file", Rank.SAFEGUARD)
