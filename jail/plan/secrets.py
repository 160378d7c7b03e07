"""Places that stay hidden inside a grant, unless they are granted by exact path."""

import os
from collections.abc import Iterator

from jail import places
from jail.errors import ProfileError
from jail.plan import untrusted
from jail.plan.draft import Draft
from jail.plan.host import Host
from jail.plan.rules import Access, Rank, within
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
# Each variable names such a place, or moves the one that is at this path below it.
_VARIABLES = """
SSH_AUTH_SOCK XAUTHORITY CREDENTIALS_DIRECTORY GNUPGHOME PASSWORD_STORE_DIR NETRC PGPASSFILE
HISTFILE ZDOTDIR/.zsh_history CLAUDE_CONFIG_DIR CODEX_HOME GEMINI_CLI_HOME/.gemini
AWS_CONFIG_FILE AWS_SHARED_CREDENTIALS_FILE AZURE_CONFIG_DIR CLOUDSDK_CONFIG KUBECONFIG
GOOGLE_APPLICATION_CREDENTIALS DOCKER_CONFIG REGISTRY_AUTH_FILE TF_CLI_CONFIG_FILE GH_CONFIG_DIR
OP_CONFIG_DIR RCLONE_CONFIG SOPS_AGE_KEY_FILE NPM_CONFIG_USERCONFIG npm_config_userconfig
CARGO_HOME/credentials CARGO_HOME/credentials.toml GRADLE_USER_HOME/gradle.properties
HF_HOME/token HF_TOKEN_PATH UV_CREDENTIALS_DIR
"""
_BASE_DIRECTORIES = {
    "XDG_CONFIG_HOME": "~/.config/",
    "XDG_DATA_HOME": "~/.local/share/",
    "XDG_CACHE_HOME": "~/.cache/",
}


def locations(draft: Draft) -> list[str]:
    """The usual places stay hidden too, as they keep what was stored before a variable was set."""
    usual = _LOCATIONS.split()
    moved = [path for path in _moved(draft, usual) if _can_be_hidden(draft, path)]
    return list(dict.fromkeys([*map(draft.locate, usual), *moved]))


def _moved(draft: Draft, usual: list[str]) -> Iterator[str]:
    for entry in _VARIABLES.split():
        name, slash, below = entry.partition("/")
        value = draft.host.variable(name) or ""
        for path in filter(None, value.split(":") if name == "KUBECONFIG" else [value]):
            yield draft.locate(path) + slash + below
    for name, default in _BASE_DIRECTORIES.items():
        if (base := draft.host.variable(name) or "").startswith("/"):
            yield from (f"{base}/{p.removeprefix(default)}" for p in usual if p.startswith(default))


def _can_be_hidden(draft: Draft, path: str) -> bool:
    """People set these variables to /dev/null, or to a directory that holds much else."""
    real = draft.host.resolve(path).path
    needed = (draft.host.home, draft.workspace, "/tmp", "/var/tmp", "/etc", "/usr/bin")
    is_device = within(real, "/dev") and not real.startswith("/dev/shm/")
    return not (is_device or within(real, "/proc") or any(within(each, real) for each in needed))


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
