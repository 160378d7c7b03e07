"""The top of the command line, which turns errors into exit statuses."""

import os
import sys

from jail.errors import JailError
from jail.terminal import console

_INTERRUPTED, _BROKEN_PIPE = 130, 141  # As a shell reports SIGINT and SIGPIPE.


def _dispatch(words: list[str]) -> int:
    """A plain `run` or `exec` goes without click."""
    if words[:1] == ["exec"]:
        from jail.features.named.cli import exec
        from jail.terminal import plain

        given = plain.parse(exec.OPTIONS, exec.options_first(words[1:]))
        if given and len(given["command"]) > 1:
            return exec.execute(**given)
    elif words[:1] == ["run"]:
        from jail.terminal import options

        if given := options.plain_run(words[1:]):
            from jail.cli import execution

            return execution.run(**given)
    from jail.cli import commands

    return commands.dispatch(words)


def _status() -> int:
    try:
        status = _dispatch(sys.argv[1:])
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except JailError as error:
        for line in str(error).split("\n"):  # A SetupError has a cause, then its fixes.
            console.say(line)
    except BrokenPipeError:
        return _BROKEN_PIPE
    except OSError as error:
        console.say(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    return console.FAILED


def main() -> None:
    status = _status()
    try:
        sys.stdout.flush()
    except OSError:  # Python would try again as it exits, print the error and exit 120.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if sys.argv[1:2] == ["run"]:
        from jail.owner import forkserver

        forkserver.stop()
    if sys.argv[1:2] in (["run"], ["exec"]):
        os._exit(status)  # Taking the interpreter apart would cost a tenth of the run.
    sys.exit(status)
