"""Taking the logins out of git's settings."""

import re

LARGEST_CONFIG = 1 << 20
_SETTING = r"(?im)^[ \t]*(extraheader|helper|\S*(token|secret|password|pass))[ \t]*=(.*\\\n)*.*"


def without_login(text: str) -> str:
    """Over HTTP, a URL's name may be a token. Elsewhere it chooses the account, so it stays."""
    return re.sub(r"(?i)(https?://)[^/\s]*@|(://[^/\s:@]*):[^/\s]*(?=@)", r"\1\2", text)


def cover_for(config: str) -> str | None:
    """What a jail reads in place of a repository's config. None if that has no login."""
    cleaned = re.sub(_SETTING, "", without_login(config))
    return None if cleaned == config else cleaned
