"""Checking one command, with what it overrides, into the request that runs it."""

import os
from collections.abc import Mapping, Sequence

from jail.errors import ProfileError, host_failures
from jail.linux import proc
from jail.policy import options, schema, values
from jail.protocol.client import Run

Argv = Sequence[str | bytes | os.PathLike[str]]
Timeout = float | str | None


def checked(
    argv: Argv,
    cwd: options.StrPath | None = None,
    env: Mapping[str, str] | None = None,
    timeout: Timeout = None,
    user: str | int | None = None,
) -> Run:
    if timeout is not None:
        timeout = schema.checked(values.duration, timeout, "timeout") or "none"
    with host_failures("read the umask"):
        umask = proc.umask()
    return Run(
        argv=options.command(argv),
        cwd=None if cwd is None else schema.checked(values.path, cwd, "cwd"),
        env=() if env is None else schema.checked(values.variables, env, "env"),
        timeout=timeout,
        umask=umask,
        user=checked_user(user),
    )


def checked_user(user: object) -> str | None:
    return None if user is None else str(schema.checked(values.image_user, user, "user"))


def from_client(run: Run) -> Run:
    """Another process's request, checked, and with only the fields that it may set."""
    if run.terminal not in (None, 0, 1, 2):
        raise ProfileError("terminal: not a standard descriptor")
    return checked(run.argv, run.cwd, dict(run.env), run.timeout, run.user).replace(
        umask=run.umask & 0o777,
        terminal=run.terminal,
        terminal_env=schema.checked(values.variables, dict(run.terminal_env), "env"),
        job_control=bool(run.job_control),
        announce=bool(run.announce),
        can_ask=bool(run.can_ask),
    )
