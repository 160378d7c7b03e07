"""The well-known names of a workspace's secret files.

No file counts for its content, or for an ending such as `.pem`: builds make keys, and read them.
"""

import functools
import re
from typing import Literal

from jail.policy.set_aside import former_name

Kind = Literal["dotenv", "npmrc", "other"]

_DOTENV = r"\.(env|dev\.vars|flaskenv)([._ -].+)?"
_OTHERS = r"[._]netrc|\.pypirc|\.pgpass|\.git-credentials|id_(rsa|dsa|(ecdsa|ed25519)(_sk)?)"
# These count only in a directory of that name.
_IN_DIRECTORIES = {
    "credentials": (".aws", ".cargo", ".gem"),
    "credentials.toml": (".cargo",),
    "config.json": (".docker",),
    "config": (".kube",),
}
# Vim's swap and undo files, Emacs's autosave, backups, and the names of atomic saves.
_EDITORS_COPY = r"\.(.+)\.(?:sw[a-p]|un~)|#(.+)#|(.+?)(~|\.bak|\.orig|\.save|\.tmp[.\w]*|___jb_\w+)"
_TEMPLATES = {"example", "sample", "template", "tmpl", "tpl", "dist", "defaults", "schema"}
_STARTS = (".", "_", "#", "id_", *_IN_DIRECTORIES)
# Other people's code. By name alone, as a jail could plant a marker beside a secret.
NOT_SEARCHED = ("node_modules", "site-packages", "__pycache__")


def kind(directory: str, name: str) -> Kind | None:
    """`directory` is the last name of the one that holds the file."""
    if not name.startswith(_STARTS):
        return None
    # jail renames the `config` of a directory that a command has made look like a repository.
    return "other" if directory in _IN_DIRECTORIES.get(former_name(name), ()) else _kind(name)


@functools.lru_cache(maxsize=1024)
def _kind(name: str) -> Kind | None:
    if re.fullmatch(_DOTENV, name, re.DOTALL):
        return None if is_template(name) else "dotenv"
    if name == ".npmrc":
        return "npmrc"
    if re.fullmatch(_OTHERS, name):
        return "other"
    copy = re.fullmatch(_EDITORS_COPY, name, re.DOTALL)
    original = copy and next(filter(None, copy.groups()))
    is_swap_file = copy and copy[1]  # Vim adds no second dot to a name that has one.
    if original and (_kind(original) or (is_swap_file and _kind(f".{original}"))):
        return "other"
    return None


def is_template(name: str) -> bool:
    is_like_one = name.startswith((".env.", ".env-", ".env_", ".dev.vars."))
    return is_like_one and not _TEMPLATES.isdisjoint(re.split(r"[._-]", name))


def of_path(path: str) -> Kind | None:
    above, _, name = path.rpartition("/")
    return kind(above.rpartition("/")[2], name)
