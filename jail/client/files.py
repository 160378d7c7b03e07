"""The file methods. The confined launcher opens the path; only the bytes move here."""

import errno
import os

from jail.errors import DeniedError
from jail.owner.owner import Session
from jail.plan import explain
from jail.policy import schema, values
from jail.policy.options import StrPath

MAX_READ = 16 << 20
MAX_ENTRIES = 100_000
_REFUSALS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ELOOP)


def _open(session: Session, kind: str, given: StrPath) -> int:
    try:
        return _obtain(session, kind, given)
    except DeniedError as error:
        session.trail.write(f"file.{kind}", "high", "refused", os.fsdecode(given), rule=str(error))
        raise


def _obtain(session: Session, kind: str, given: StrPath) -> int:
    name = schema.checked(values.path, given, "path")
    if name == "~" or name.startswith("~/"):
        name = session.plan.env["HOME"] + name[1:]
    path, action = os.path.join(session.plan.spec.cwd, name), "write" if kind == "write" else "read"
    session.mend()
    try:
        fd = session.obtain(kind, path)[0]
    except OSError as error:
        if error.errno == errno.ENXIO:
            raise DeniedError(f"cannot {action} {name}: not a regular file") from None
        _refuse_if_policy(session, action, name)
        if error.errno in _REFUSALS:
            raise DeniedError(f"cannot {action} {name}: {error.strerror}") from None
        raise OSError(error.errno, error.strerror, name) from None
    try:
        if kind == "read" and os.fstat(fd).st_size == 0:  # Do not pass a blank off as the file.
            _refuse_if_policy(session, action, name, only="hidden")
    except BaseException:
        os.close(fd)
        raise
    return fd


def _refuse_if_policy(session: Session, action: str, name: str, only: str = "") -> None:
    """Words for what the kernel has already decided."""
    verdict = explain.file_access(session.plan, action, name)
    if not verdict.allowed and verdict.rule.startswith(only):
        raise DeniedError(f"cannot {action} {name}: {verdict.rule}; {verdict.hint}") from None


def read(session: Session, path: StrPath, max_size: int) -> bytes:
    with open(_open(session, "read", path), "rb") as file:
        data = bytearray()
        while len(data) <= max_size and (chunk := file.read(1 << 20)):
            data += chunk
    if len(data) > max_size:
        raise DeniedError(f"cannot read {os.fspath(path)}: larger than max_size, {max_size} bytes")
    return bytes(data)


def write(session: Session, path: StrPath, data: memoryview) -> None:
    limit = session.plan.profile.file_size
    if limit is not None and len(data) > limit:
        shown = values.show_size(limit)
        raise DeniedError(f"cannot write {os.fspath(path)}: larger than limits.file_size, {shown}")
    name = schema.checked(values.path, path, "path")
    session.trail.write("file.write", "medium", "started", name, size=len(data))
    with open(_open(session, "write", path), "wb") as file:
        before = os.fstat(file.fileno()).st_size
        try:
            if data:  # Claim the space first, so that a full disk leaves the old content whole.
                os.posix_fallocate(file.fileno(), 0, len(data))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                file.truncate(before)
                raise
        file.write(data)
        file.truncate()


def list_names(session: Session, path: StrPath, mark_directories: bool = False) -> list[str]:
    fd = _open(session, "list", path)
    try:
        with os.scandir(fd) as entries:
            names = [
                entry.name + "/" * (mark_directories and entry.is_dir(follow_symlinks=False))
                for entry, _ in zip(entries, range(MAX_ENTRIES + 1), strict=False)
            ]
    finally:
        os.close(fd)
    if len(names) > MAX_ENTRIES:
        raise DeniedError(f"cannot list {os.fspath(path)}: more than {MAX_ENTRIES} entries")
    return sorted(names)
