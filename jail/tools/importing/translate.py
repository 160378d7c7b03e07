"""Telling whose settings a file holds, and making a profile of them."""

from typing import NamedTuple

from jail.errors import ProfileError
from jail.policy import schema
from jail.text import printable
from jail.tools.importing import claude_code, fence, srt
from jail.tools.importing.settings import Source, flatten, read

_UNKNOWN = (
    'not the settings of sandbox-runtime or fence, which have "network" or "filesystem", '
    'nor of Claude Code, which have "sandbox" or "permissions"'
)


class Imported(NamedTuple):
    toml: str
    notes: list[str]  # Each way in which the profile differs from the settings.


def translate(path: str, workspace: str) -> Imported:
    """Raises ProfileError rather than leave out a restriction on files or hosts."""
    notes: list[str] = []
    try:
        source = _source(path, workspace, notes)
        document = srt.to_document(source, workspace, notes)
    except ValueError as error:
        raise ProfileError(f"{path}: {error}") from None
    # These also go into the profile, which outlives the terminal.
    warnings = [f"NOT ENFORCED: {rule}" for rule in source.unenforced]
    comments = "".join(f"# {printable(warning)}\n" for warning in warnings)
    return Imported(comments + schema.to_toml(document), [*dict.fromkeys(notes), *warnings])


def _source(path: str, workspace: str, notes: list[str]) -> Source:
    document = read(path)
    if claude_code.recognises(document):
        return claude_code.convert(document, path, notes)
    if fence.recognises(document, path):
        return fence.convert(document, path, workspace, notes)
    if document.keys().isdisjoint(srt.TABLES):
        raise ValueError(_UNKNOWN)
    return Source(srt.TOOL, flatten(document, srt.TABLES))
