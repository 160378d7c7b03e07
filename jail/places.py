"""Where jail keeps and finds its own files."""

import os
import pwd

_PACKAGE = os.path.dirname(os.path.abspath(__file__))


def home() -> str:
    given = os.environ.get("HOME", "")
    return given if os.path.isabs(given) else account_home(os.getuid())


def account_home(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_dir
    except KeyError:
        return "/nonexistent"


def _xdg(variable: str, default: str) -> str:
    given = os.environ.get(variable, "")
    return given if os.path.isabs(given) else os.path.join(home(), default)


def config_home() -> str:
    return _xdg("XDG_CONFIG_HOME", ".config")


def state_dir() -> str:
    """The directory that no jail may see."""
    from_systemd = os.environ.get("STATE_DIRECTORY", "").partition(":")[0]
    return from_systemd or os.path.join(_xdg("XDG_STATE_HOME", ".local/state"), "jail")


def shipped_profiles() -> str:
    """A wheel holds `profiles/` inside the package; a checkout holds it alongside."""
    packaged = os.path.join(_PACKAGE, "_profiles")
    checkout = os.path.join(os.path.dirname(_PACKAGE), "profiles")
    return packaged if os.path.isdir(packaged) else checkout


def profile_dirs() -> tuple[str, ...]:
    return os.path.join(config_home(), "jail/profiles"), "/etc/jail/profiles", shipped_profiles()
