"""The process that runs each probe with no jail around it."""

import marshal
import os
import sys
from typing import Any

from jail.linux import privileges
from jail.linux.descriptors import close_all, readable
from jail.tools.verify import probes
from jail.tools.verify.probes import hangs_up


def _run(probe: Any) -> tuple[bytes, int, bool]:
    (output, child_output), (errors, child_errors) = os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(child_output, 1)
            os.dup2(child_errors, 2)
            os.close(errors)  # A daemon leaves once that pipe has no reader.
            os.setsid()
            probes.main(*probe)
        finally:
            os._exit(1)
    close_all([child_output, child_errors])
    _, status = os.waitpid(pid, 0)  # No probe prints more than a pipe holds.
    code = os.waitstatus_to_exitcode(status)
    survivor = not hangs_up(errors, 0)
    printed = os.read(output, 65536) if readable(output, 0) else b""
    close_all([output, errors])
    return printed, code if code >= 0 else 128 - code, survivor


def serve() -> None:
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
