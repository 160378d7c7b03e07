"""What a jail reads in place of the host's git config, where it has no private repository."""

import re

MOST_BYTES = 1 << 20


def without_logins(config: str) -> str | None:
    """None if it has none."""
    is_login = r"(?im)^[ \t]*(extraheader|helper|\S*(token|secret|password|pass))[ \t]*=(.*\\\n)*.*"
    cleaned = re.sub(is_login, "", re.sub(r"(?i)(https?://)[^/\s]*@", r"\1", config))
    return None if cleaned == config else cleaned
