"""A client's file calls. The confined launcher makes them, so the kernel decides."""

import errno
import os
from typing import TYPE_CHECKING

from jail.errors import DeniedError, denied
from jail.plan import verdicts
from jail.policy import values
from jail.protocol.client import FileCall, OpenFile
from jail.protocol.launcher import OpenPath, PathCall
from jail.reasons import Reason
from jail.result import Verdict

if TYPE_CHECKING:
    from jail.owner.owner import Owner

_REFUSALS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ELOOP)


def open_in_jail(owner: "Owner", request: OpenFile) -> int:
    if request.purpose == "write":
        limit = owner.plan.profile.file_size
        if limit is not None and request.size > limit:
            rule = f"larger than limits.file_size, {values.show_size(limit)}"
            raise denied(f"cannot write {request.path}: {rule}", Reason.LIMIT)
        owner.audit.write("file.write", "medium", "started", request.path, size=request.size)
    try:
        return _open(owner, request)
    except DeniedError as error:
        action = f"file.{request.purpose}"
        owner.audit.write(action, "high", "refused", request.path, rule=str(error))
        raise


def call_in_jail(owner: "Owner", request: FileCall) -> object:
    name, other, cwd = _expanded(owner, request.path), request.other, owner.plan.start_directory
    action = "read" if request.call in ("stat", "lstat", "mode", "identity") else "write"
    if request.call == "rename":
        other = os.path.join(cwd, _expanded(owner, other))
    if action == "write":
        target = f"{request.path} -> {request.other}" if other else request.path
        owner.audit.write(f"file.{request.call}", "medium", "started", target)
    owner.prepare()
    try:
        call = PathCall(request.call, os.path.join(cwd, name), other, request.umask)
        return owner.launcher.call(call)
    except OSError as error:
        failure = _explained(owner, action, name, error)
        if request.call == "rename" and not isinstance(failure, DeniedError):
            of_target = _explained(owner, action, other, error)
            if isinstance(of_target, DeniedError):
                failure = of_target
    if isinstance(failure, DeniedError):
        owner.audit.write(f"file.{request.call}", "high", "refused", name, rule=str(failure))
    raise failure


def _expanded(owner: "Owner", name: str) -> str:
    return owner.plan.env["HOME"] + name[1:] if name == "~" or name.startswith("~/") else name


def _open(owner: "Owner", request: OpenFile) -> int:
    plan, name = owner.plan_with_layer, _expanded(owner, request.path)
    action = "write" if request.purpose == "write" else "read"
    owner.prepare()
    try:
        path = os.path.join(plan.start_directory, name)
        fd = owner.launcher.open(OpenPath(path, request.purpose, request.umask, request.size))[0]
    except OSError as error:
        raise _explained(owner, action, name, error) from None
    try:
        if request.purpose == "read" and os.fstat(fd).st_size == 0:
            verdict = verdicts.file_access(plan, action, name)
            if verdict.reason == Reason.HIDDEN:  # Do not pass a blank off as the file.
                raise _refusal(action, name, verdict)
    except BaseException:
        os.close(fd)
        raise
    return fd


def _explained(owner: "Owner", action: str, name: str, error: OSError) -> Exception:
    """Words for what the kernel has already decided."""
    if error.errno == errno.EDQUOT and (limit := owner.plan.spec.limits.disk):
        rule = f"it does not fit in limits.disk, {values.show_size(limit)}"
        return denied(f"cannot {action} {name}: {rule}", Reason.LIMIT)
    if error.errno == errno.ENXIO:
        return denied(f"cannot {action} {name}: not a regular file", Reason.NOT_REGULAR)
    if error.errno not in (errno.EISDIR, errno.EEXIST):
        verdict = verdicts.file_access(owner.plan_with_layer, action, name)
        if not verdict.allowed:
            return _refusal(action, name, verdict)
    if error.errno in _REFUSALS:
        return denied(f"cannot {action} {name}: {error.strerror}", Reason.PERMISSION)
    return OSError(error.errno, error.strerror, name)


def _refusal(action: str, name: str, verdict: Verdict) -> DeniedError:
    assert verdict.reason is not None
    return denied(f"cannot {action} {name}: {verdict.rule}; {verdict.hint}", verdict.reason)
