"""The top of the command line, which turns errors into exit statuses."""

import os
import signal
import sys

from jail.cli import console, options
from jail.errors import JailError, SetupError
from jail.owner import forkserver


def _dispatch(words: list[str]) -> int:
    if words[:1] == ["run"] and (given := options.plain_run(words[1:])):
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
        return 128 + signal.SIGINT
    except SetupError as error:
        for line in str(error).split("\n"):  # A cause, then its fixes.
            console.say(line)
    except JailError as error:
        console.say(str(error))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    except OSError as error:
        console.say(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    return console.FAILED


def main() -> None:
    status = _status()
    if sys.argv[1:2] == ["run"]:  # Taking the interpreter apart would cost a tenth of the run.
        forkserver.stop()
        os._exit(status)
    sys.exit(status)
