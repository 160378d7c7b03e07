"""The process that runs each probe with no jail around it."""

import marshal
import os
import select
import sys
from typing import Any

from jail.tools.verify import probes


def _run(probe: Any) -> tuple[bytes, int, bool]:
    (output, child_output), (errors, child_errors) = os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        try:
            for number, fd in enumerate(
                (os.open(os.devnull, os.O_RDONLY), child_output, child_errors)
            ):
                os.dup2(fd, number)
            os.close(errors)  # A daemon leaves once that pipe has no reader.
            os.setsid()
            probes.main(*probe)
        finally:
            os._exit(1)
    os.close(child_output)
    os.close(child_errors)
    code = os.waitstatus_to_exitcode(
        os.waitpid(pid, 0)[1]
    )  # No probe prints more than a pipe holds.
    poll = select.poll()
    poll.register(errors, 0)
    survivor = not poll.poll(0)
    printed = os.read(output, 65536) if select.select([output], [], [], 0)[0] else b""
    os.close(output)
    os.close(errors)
    return printed, code if code >= 0 else 128 - code, survivor


def serve() -> None:
    from jail.linux import privileges

    if account := marshal.load(sys.stdin.buffer):
        privileges.become(*account)
    privileges.allow_tracing()
    reply: Any = None
    while True:
        sys.stdout.buffer.write(marshal.dumps(reply))
        sys.stdout.buffer.flush()
        try:
            reply = _run(marshal.load(sys.stdin.buffer))
        except EOFError:
            return
