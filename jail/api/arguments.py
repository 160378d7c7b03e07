"""Checking the arguments of the public methods."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

from jail.client import exchange
from jail.client.driver import Cancellation
from jail.client.exchange import OnOutput
from jail.client.link import Link
from jail.errors import CommandError
from jail.policy import calls, options, schema, values
from jail.policy.calls import Argv, Timeout
from jail.policy.options import Options, StrPath
from jail.protocol.client import Run
from jail.result import Output, Result


class Overrides(TypedDict, total=False):
    """What one command in an open jail may change. `env` adds to the jail's."""

    timeout: Timeout
    cwd: StrPath | None
    env: Mapping[str, str] | None
    user: str | int | None


class SpawnArguments(Overrides, total=False):
    detach: bool
    terminal: bool


class Capturing(TypedDict, total=False):
    input: str | bytes | None
    check: bool
    cancel: Cancellation | None
    on_stdout: OnOutput | None
    on_stderr: OnOutput | None


class RunArguments(Overrides, Capturing, total=False):
    pass


class OneShotArguments(Options, Capturing, total=False):
    pass


def check_names(method: str, given: Mapping[str, Any], kind: type, *more: str) -> None:
    options.check_keywords(method, given, [*kind.__annotations__, *more])


def encoded(data: str | bytes) -> memoryview:
    raw = data.encode(errors="surrogateescape") if isinstance(data, str) else data
    return memoryview(raw).cast("B")


def path(given: StrPath) -> str:
    checked: str = schema.checked(values.path, given, "path")
    return checked


class Call(NamedTuple):
    """A checked call of a `run` method."""

    run: Run
    input: memoryview | None
    text: bool
    check: bool
    cancel: Cancellation | None
    callbacks: tuple[OnOutput | None, OnOutput | None]

    @classmethod
    def of(
        cls,
        method: str,
        command: Argv,
        text: bool,
        given: Mapping[str, Any],
        *,
        awaits: bool = False,
    ) -> "Call":
        check_names(method, given, RunArguments, "text")
        data, cancel = given.get("input"), given.get("cancel")
        if cancel is not None and not isinstance(cancel, Cancellation):
            raise TypeError(f"{method}(): cancel must be a jail.Cancellation")
        return cls(
            calls.checked(
                command, given.get("cwd"), given.get("env"), given.get("timeout"), given.get("user")
            ),
            None if data is None else encoded(data),
            text,
            given.get("check", False),
            cancel,
            (
                options.callback(given, "on_stdout", awaits),
                options.callback(given, "on_stderr", awaits),
            ),
        )

    def perform(self, link: Link) -> Result[Any]:
        return exchange.run(link, self.run, self.input, self.text, self.cancel, self.callbacks)

    def checked(self, result: Result[Output]) -> Result[Output]:
        if self.check and result.exit_code != 0:
            reasons = "".join(f"; {reason}" for reason in (*result.denials, *result.warnings))
            name, code = os.fsdecode(self.run.argv[0]), result.exit_code
            message = f"{name!r} failed with exit code {code} ({result.status}){reasons}"
            raise CommandError(message, result)
        return result
