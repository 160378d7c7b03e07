"""The shapes of text that are known to hold no token. Text of any other shape stays outside."""

import re
from urllib.parse import parse_qsl, urlsplit

from jail.plan.host import Host

_WORD = r"(?:[a-z]{1,20}|[A-Z]{1,16}|[A-Z]?[a-z]{2,12}(?:[A-Z][a-z]{2,12}){0,3})\d{0,3}|\d{1,5}|k8s"
_REFERENCE = r"\$\{[A-Za-z_]\w*\}|\$[A-Z_][A-Z0-9_]*\b"
_SWITCHES = ("", "0", "1", "true", "false")
# The ends of the names of variables that hold a choice, and of those that hold a number.
_CHOICES = r"MODEL|REGION|PROFILE|PROJECT|PROJECT_ID|LEVEL|EXPORTER|PROTOCOL|NODE_ENV|TZ|LANG"
_NUMBERS = r"MS|SECONDS|TIMEOUT|INTERVAL|TOKENS|LENGTH|PORT|OVERRIDE"
# Options of MCP servers and their launchers that are followed by a name, or take no value.
_BEFORE_A_NAME = """
-- -y --yes -m -i -it --rm --init -q --quiet --from --with --package --python --stdio --transport
--browser --context --mode --toolsets --tools --log-level --host --port --model --name --region
"""


def is_words(text: str) -> bool:
    """Ordinary words and small numbers, as in the name of a package or a file."""
    return all(re.fullmatch(_WORD, word) for word in re.findall(r"[^-_./@:*~^ ]+", text))


def is_address(text: str) -> bool:
    """A URL with no login, and with no key in its path or query."""
    try:
        url = urlsplit(re.sub(_REFERENCE, "0", text))
    except ValueError:
        return False
    query = parse_qsl(url.query, keep_blank_values=True)
    is_bare = all(is_words(name) and value.lower() in _SWITCHES for name, value in query)
    has_host = url.scheme and re.fullmatch(r"[\w.:\[\]-]+", url.netloc)
    return bool(has_host) and is_bare and is_words(url.path) and not url.fragment


def is_value(host: Host, text: str) -> bool:
    """A switch, the name of a variable, an address or a path."""
    if text.lower() in _SWITCHES or re.fullmatch(rf"(\w+:? ){{0,2}}(?:{_REFERENCE})", text):
        return is_words(re.sub(_REFERENCE, "", text))
    if text.startswith("/") and "\0" not in text and host.resolve(text).mode:
        return True
    is_path = text == "." or text.startswith(("/", "./", "../", "~/", "${"))
    return (is_path and is_words(re.sub(_REFERENCE, "", text))) or is_address(text)


def is_variable(host: Host, name: str, value: str) -> bool:
    if re.fullmatch(rf"(\w+_)?({_NUMBERS})", name) and value.isdigit():
        return True
    return bool(re.fullmatch(rf"(\w+_)?({_CHOICES})", name)) or is_value(host, value)


def are_arguments(host: Host, words: list[str]) -> bool:
    return all(_is_argument(host, *pair) for pair in zip(["", *words], words, strict=False))


def _is_argument(host: Host, previous: str, word: str) -> bool:
    if re.fullmatch(r"--[a-zA-Z-]*|-[a-zA-Z]{1,2}", word):
        return True
    if option := re.fullmatch(r"(--[a-zA-Z-]+)=(.*)", word):
        previous, word = option.groups()
    elif previous.startswith("-") and "=" in previous:
        previous = ""
    if previous in ("-e", "--env"):
        name, _, value = word.partition("=")
        return name.isidentifier() and is_variable(host, name, value)
    is_operand = not previous.startswith("-") or previous in _BEFORE_A_NAME.split()
    is_name = re.fullmatch(r"@?\w[\w./-]*((@|:|==)[\w.^~-]+)?", word)
    return bool(is_operand and is_name and is_words(word.replace("==", "@"))) or is_value(
        host, word
    )
