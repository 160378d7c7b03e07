"""A client's file calls. The confined launcher makes them, so the kernel decides."""

import contextlib
import errno
import fcntl
import os
import shlex

from jail.errors import DeniedError, denied
from jail.owner.launcher import Launcher
from jail.owner.part import Log, Part
from jail.plan import verdicts
from jail.plan.plan import Plan
from jail.policy import values
from jail.protocol.client import FileCall, OpenFile
from jail.protocol.message import Message
from jail.protocol.spec import COVER_NOTE
from jail.reasons import Reason
from jail.result import Verdict

_REFUSALS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ELOOP)


def open_in_jail(
    plan: Plan, parts: list[Part], launcher: Launcher, log: Log, request: OpenFile
) -> int:
    if request.purpose == "write":
        limit = plan.profile.file_size
        if limit is not None and request.size > limit:
            rule = f"larger than limits.file_size, {values.show_size(limit)}"
            raise denied(f"cannot write {request.path}: {rule}", Reason.LIMIT)
        log.write("file.write", "medium", "started", request.path, size=request.size)
    try:
        return _open(plan, parts, launcher, request)
    except DeniedError as error:
        action = f"file.{request.purpose}"
        log.write(action, "high", "refused", request.path, rule=str(error))
        raise


def call_in_jail(plan: Plan, launcher: Launcher, log: Log, request: FileCall) -> Message:
    name, other, cwd = _expanded(plan, request.path), request.other, plan.start_directory
    action = "read" if request.call in ("stat", "lstat", "mode", "identity") else "write"
    if request.call == "rename":
        other = os.path.join(cwd, _expanded(plan, other))
    if action == "write":
        target = f"{request.path} -> {request.other}" if other else request.path
        log.write(f"file.{request.call}", "medium", "started", target)
    try:
        call = request.replace(path=os.path.join(cwd, name), other=other)
        return launcher.call(call)[0]
    except OSError as error:
        failure = _explained(plan, action, name, error)
        if request.call == "rename" and not isinstance(failure, DeniedError):
            of_target = _explained(plan, action, other, error)
            if isinstance(of_target, DeniedError):
                failure = of_target
    if isinstance(failure, DeniedError):
        log.write(f"file.{request.call}", "high", "refused", name, rule=str(failure))
    raise failure


def _expanded(plan: Plan, name: str) -> str:
    return plan.env["HOME"] + name[1:] if name == "~" or name.startswith("~/") else name


def _open(plan: Plan, parts: list[Part], launcher: Launcher, request: OpenFile) -> int:
    name = _expanded(plan, request.path)
    action = "write" if request.purpose == "write" else "read"
    if action == "write":  # The write would succeed, but only in jail's copy of the file.
        _refuse_if_hidden(plan, parts, action, name)
    try:
        path = os.path.join(plan.start_directory, name)
        fd = launcher.call(request.replace(path=path))[1][0]
    except OSError as error:
        raise _explained(plan, action, name, error) from None
    try:
        if request.purpose == "read" and _is_cover(fd):  # Do not pass it off as the file.
            _refuse_if_hidden(plan, parts, action, name)
    except BaseException:
        os.close(fd)
        raise
    return fd


def _refuse_if_hidden(plan: Plan, parts: list[Part], action: str, name: str) -> None:
    path = verdicts.locate(plan, name)[0]
    if verdicts.file_rule(plan, action, path).reason == Reason.HIDDEN:
        raise _refusal(action, name, verdicts.file_access(plan, action, name))
    if any(part.hides(path) for part in parts):
        fix = shlex.join([f"--{action}", verdicts.on_host(plan, path) or path])
        problem = f"hidden since it appeared in the open jail; to grant it to a new one, add {fix}"
        raise denied(f"cannot {action} {name}: {problem}", Reason.HIDDEN)


def _is_cover(fd: int) -> bool:
    """One that the jail has rewritten is its own file."""
    with contextlib.suppress(OSError):  # Only a command's read may move a cover's time of access.
        fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | os.O_NOATIME)
    return os.pread(fd, len(COVER_NOTE), 0) in (b"", COVER_NOTE.encode())


def _explained(plan: Plan, action: str, name: str, error: OSError) -> Exception:
    """Words for what the kernel has already decided."""
    if error.errno == errno.EDQUOT and (limit := plan.spec.limits.disk):
        rule = f"it does not fit in limits.disk, {values.show_size(limit)}"
        return denied(f"cannot {action} {name}: {rule}", Reason.LIMIT)
    if error.errno == errno.ENXIO:
        return denied(f"cannot {action} {name}: not a regular file", Reason.NOT_REGULAR)
    if error.errno not in (errno.EISDIR, errno.EEXIST):
        verdict = verdicts.file_access(plan, action, name)
        is_absent = error.errno == errno.ENOENT and verdict.reason == Reason.NOT_GRANTED
        if not verdict.allowed and not (is_absent and plan.other_root):  # Whatever the host has.
            return _refusal(action, name, verdict)
    if error.errno in _REFUSALS:
        return denied(f"cannot {action} {name}: {error.strerror}", Reason.PERMISSION)
    return OSError(error.errno, error.strerror, name)


def _refusal(action: str, name: str, verdict: Verdict) -> DeniedError:
    assert verdict.reason is not None
    return denied(f"cannot {action} {name}: {verdict.rule}; {verdict.hint}", verdict.reason)
