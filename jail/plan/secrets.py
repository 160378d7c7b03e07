"""Places that stay hidden inside a grant, unless they are granted by exact path."""

from jail.plan.draft import Draft
from jail.plan.rules import Rank

_LOCATIONS = """
~/.ssh ~/.gnupg ~/.aws ~/.azure ~/.kube ~/.docker ~/.netrc ~/.npmrc ~/.pypirc ~/.pgpass
~/.git-credentials ~/.vault-token ~/.password-store ~/.pki ~/.mozilla ~/.thunderbird ~/.Xauthority
~/.bash_history ~/.zsh_history ~/.claude ~/.claude.json ~/.codex ~/.terraform.d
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


def add(draft: Draft) -> None:
    for path in locations(draft):
        draft.restrict(path, "hide", "a well-known secret location", Rank.SAFEGUARD)
    for path in draft.host.state_dirs:
        draft.restrict(path, "hide", "jail's own state", Rank.HIDE)
    for path in (f"{draft.host.config_home}/jail", "/etc/jail"):
        draft.restrict(path, "protect", "jail's own profiles", Rank.SAFEGUARD)
    # Blank rather than unreadable: `grep -r` and dotenv loaders fail on a file they cannot open.
    # A directory called .env is a virtual environment.
    if not draft.host.resolve(dotenv := f"{draft.workspace}/.env").is_dir:
        draft.restrict(dotenv, "blank", "the workspace's .env file", Rank.SAFEGUARD)
