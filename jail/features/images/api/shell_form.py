"""Giving a built image's ENTRYPOINT and CMD the Dockerfile's SHELL, as Docker does.

For one in shell form, buildah writes `/bin/sh -c` whatever the SHELL is.
"""

import re

from jail.errors import JailError
from jail.features.images.storage.config import Config

_DEFAULT = ("/bin/sh", "-c")
_INSTRUCTION = re.compile(r"(?:/bin/sh -c #\(nop\) +)?(SHELL|ENTRYPOINT|CMD) +(.*)", re.I | re.S)


def corrected(config: Config) -> Config:
    return config._replace(
        entrypoint=_with_shell(config, "ENTRYPOINT", config.entrypoint),
        command=_with_shell(config, "CMD", config.command),
    )


def _with_shell(config: Config, instruction: str, words: tuple[str, ...]) -> tuple[str, ...]:
    matches = filter(None, map(_INSTRUCTION.fullmatch, config.history))
    steps = [(match[1].upper(), match[2].strip()) for match in matches]
    last = max((n for n, (name, _) in enumerate(steps) if name == instruction), default=None)
    if last is None or words != (*_DEFAULT, steps[last][1]):  # It is in exec form.
        return words
    shells = [n for n, (name, _) in enumerate(steps) if name == "SHELL"]
    if not shells or shells[0] > last:
        return words
    if shells[-1] > last:  # The image records only the last SHELL.
        raise JailError(
            f"its {instruction} stands between two SHELL lines, which buildah gets wrong; "
            f'write it in exec form, such as {instruction} ["/bin/bash", "-c", "..."]'
        )
    return (*(config.shell or _DEFAULT), words[-1])
