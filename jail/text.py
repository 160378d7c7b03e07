"""Showing values to people, and making hostile text safe to show."""


def printable(text: str, keep: str = "") -> str:
    """Escape whatever could steer a terminal or forge a line, except the characters in `keep`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def show_duration(seconds: float) -> str:
    return f"{seconds / 60:.0f}m" if seconds % 60 == 0 else f"{seconds:.15g}s"
