"""Telling the logins in git's files, and taking them out of URLs."""

import os
import re

# What git and common tools write by themselves. None of these settings is for a login.
_PLAIN_SECTIONS = "core|remote|branch|submodule|user|extensions|lfs|pull|push|jail|gc|maintenance"
_PLAIN_NAMES = (
    "repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|worktree|autocrlf"
    "|hookspath|sparsecheckout(cone)?|worktreeconfig|objectformat|refstorage|url|pushurl|fetch"
    "|tagopt|mirror|promisor|partialclonefilter|remote|pushremote|merge|rebase|autosetupremote"
    "|active|name|email|made|addedbyjail|vscode-merge-base|gh-resolved|auto|strategy"
)
_PLAIN_CONFIG = (
    rf'(?i)(?:\[(?:{_PLAIN_SECTIONS})(?: "[^"\\\n@]*")?\]\n'
    rf'|[ \t]*(?:{_PLAIN_NAMES}) ?=[^"\\#;\n]*\n|\n)*+'
)


def without_login(text: str) -> str:
    """Over HTTP, a URL's name may be a token. Elsewhere it chooses the account, so it stays."""
    return re.sub(r"(?i)(https?://)[^/\s]*@|(://[^/\s:@]*):[^/\s]*(?=@)", r"\1\2", text)


def has_login(text: bytes) -> bool:
    """Whether `without_login` would change it. This is far quicker on a long text."""
    found = re.finditer(rb"://[^/\s]*@", text)
    urls = (
        text[max(each.start() - len("https"), 0) : each.end()].decode("latin-1") for each in found
    )
    return any(without_login(url) != url for url in urls)


def is_plain_config(config: str) -> bool:
    """Whether it is known to have no login, so that no git need be started to parse it."""
    return bool(re.fullmatch(_PLAIN_CONFIG, config)) and not has_login(os.fsencode(config))
