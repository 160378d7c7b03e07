"""A sandbox backend for deepagents."""

import base64
import posixpath
from typing import Any

from jail import AsyncJail, Jail, Reason
from jail.agents import adapting
from jail.errors import DeniedError, ProfileError
from jail.result import Result

with adapting.extra("deepagents", "deepagents"):
    from deepagents.backends import protocol, utils
    from deepagents.backends.sandbox import MAX_BINARY_BYTES, BaseSandbox

__all__ = ["JailBackend"]

_FAILURES = (DeniedError, OSError, ValueError)  # The last covers a malformed path or text.
_CODES: dict[type[Exception], protocol.FileOperationError] = {
    DeniedError: "permission_denied",
    FileNotFoundError: "file_not_found",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
    ProfileError: "invalid_path",
}
# The SDK discards grep's errors, so a grep that lacks these options seems to find nothing.
_TRY_GREP = "echo works | grep -rHnFZ --exclude-dir=.git -e works - | head -n 1"


class JailBackend(BaseSandbox):
    """Serves a deep agent's tools from an open jail, which stays the caller's to close.

    BaseSandbox would read and edit with Python scripts. The file methods need no program, say why
    they refuse, and are audited by path, so only glob and grep are left to it.

    Uploads and downloads take paths relative to the workspace, unless `relative_paths` is False.
    """

    def __init__(self, jail: Jail | AsyncJail, *, relative_paths: bool = True) -> None:
        self._relative_paths = relative_paths
        self._jail, self._async = adapting.both(jail)

    @property
    def id(self) -> str:
        return self._jail.id

    def execute(self, command: str, *, timeout: int | None = None) -> protocol.ExecuteResponse:
        limit = adapting.shorter(self._jail, timeout or None)  # To deepagents, 0 means none.
        try:
            return _response(self._jail.run(["sh", "-c", command], text=True, timeout=limit))
        except ProfileError as error:
            return protocol.ExecuteResponse(f"jail: {error}", adapting.UNSTARTED)

    async def aexecute(
        self, command: str, *, timeout: int | None = None
    ) -> protocol.ExecuteResponse:
        """Not in a thread, so that cancelling it ends the command."""
        limit = adapting.shorter(self._jail, timeout or None)
        try:
            return _response(await self._async.run(["sh", "-c", command], text=True, timeout=limit))
        except ProfileError as error:
            return protocol.ExecuteResponse(f"jail: {error}", adapting.UNSTARTED)

    def ls(self, path: str) -> protocol.LsResult:
        try:
            names = self._jail.list_dir(path, mark_directories=True)
        except _FAILURES as error:
            return protocol.LsResult(error=_explain(error))
        return protocol.LsResult(
            entries=[
                {"path": posixpath.join(path, name.rstrip("/")), "is_dir": name.endswith("/")}
                for name in names
            ]
        )

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> protocol.ReadResult:
        try:
            if utils._get_backend_read_file_type(file_path) != "text":
                return self._read_binary(file_path)
            text = self._jail.read_file(file_path).decode(errors="replace")
        except _FAILURES as error:
            return protocol.ReadResult(error=_explain(error))
        page = utils.slice_read_response({"content": text, "encoding": "utf-8"}, offset, limit)
        if page.file_data and page.next_offset is not None:  # A sandbox's pages join with newlines.
            page.file_data["content"] = page.file_data["content"].removesuffix("\n")
        return page

    def _read_binary(self, path: str) -> protocol.ReadResult:
        try:
            data = base64.b64encode(self._jail.read_file(path, max_size=MAX_BINARY_BYTES))
        except DeniedError as error:
            if error.reason is not Reason.TOO_LARGE:
                raise
            # The SDK's suite requires these words.
            limit = f"maximum preview size of {MAX_BINARY_BYTES} bytes"
            return protocol.ReadResult(error=f"File '{path}': Binary file exceeds {limit}")
        return protocol.ReadResult(None, {"content": data.decode(), "encoding": "base64"})

    def write(self, file_path: str, content: str) -> protocol.WriteResult:
        try:
            self._jail.write_file(file_path, content)
        except _FAILURES as error:
            return protocol.WriteResult(error=_explain(error))
        return protocol.WriteResult(path=file_path)

    def edit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> protocol.EditResult:
        try:
            text = self._jail.read_file(file_path).decode()
            if text.count("\r\n") == text.count("\n") > 0:  # `read` showed the model plain ones.
                old_string, new_string = _crlf(old_string), _crlf(new_string)
            if old_string and not replace_all and (count := text.count(old_string)) > 1:
                advice = "Give more of its context, or use replace_all=True."
                return protocol.EditResult(f"The string appears multiple times ({count}). {advice}")
            edited = utils.perform_string_replacement(text, old_string, new_string, replace_all)
            if isinstance(edited, str):
                return protocol.EditResult(error=edited)
            self._jail.write_file(file_path, edited[0])
        except _FAILURES as error:
            return protocol.EditResult(error=_explain(error))
        return protocol.EditResult(path=file_path, occurrences=edited[1])

    def delete(self, file_path: str) -> protocol.DeleteResult:
        try:
            self._jail.remove(file_path, recursive=True)
        except _FAILURES as error:
            return protocol.DeleteResult(error=_explain(error))
        return protocol.DeleteResult(path=file_path)

    # The protocol's versions call the five above in a thread.
    als = protocol.BackendProtocol.als
    aread = protocol.BackendProtocol.aread
    awrite = protocol.BackendProtocol.awrite
    aedit = protocol.BackendProtocol.aedit
    adelete = protocol.BackendProtocol.adelete

    # The SDK offers the model only those options that these two accept, and adds some now and then.
    def grep(self, *arguments: Any, **options: Any) -> protocol.GrepResult:
        found = super().grep(*arguments, **options)
        return found if found.matches or found.error else _no_match(self.execute(_TRY_GREP))

    async def agrep(self, *arguments: Any, **options: Any) -> protocol.GrepResult:
        found = await super().agrep(*arguments, **options)
        return found if found.matches or found.error else _no_match(await self.aexecute(_TRY_GREP))

    def glob(self, pattern: str, path: str | None = None) -> protocol.GlobResult:
        return super().glob(pattern, path or self._jail.workspace)

    async def aglob(self, pattern: str, path: str | None = None) -> protocol.GlobResult:
        return await super().aglob(pattern, path or self._jail.workspace)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[protocol.FileUploadResponse]:
        return [self._upload(path, data) for path, data in files]

    def download_files(self, paths: list[str]) -> list[protocol.FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, data: bytes) -> protocol.FileUploadResponse:
        if not (self._relative_paths or posixpath.isabs(path)):
            return protocol.FileUploadResponse(path, "invalid_path")
        try:
            self._jail.write_file(path, data)
        except _FAILURES as error:
            return protocol.FileUploadResponse(path, _code(error))
        return protocol.FileUploadResponse(path)

    def _download(self, path: str) -> protocol.FileDownloadResponse:
        if not (self._relative_paths or posixpath.isabs(path)):
            return protocol.FileDownloadResponse(path, error="invalid_path")
        try:
            return protocol.FileDownloadResponse(path, self._jail.read_file(path))
        except _FAILURES as error:
            return protocol.FileDownloadResponse(path, error=_code(error))


def _response(result: Result[str]) -> protocol.ExecuteResponse:
    output = "\n".join(filter(None, [result.stdout, result.stderr])) + adapting.remarks(result)
    return protocol.ExecuteResponse(output, result.exit_code, result.truncated)


def _no_match(trial: protocol.ExecuteResponse) -> protocol.GrepResult:
    if ":works" in trial.output:
        return protocol.GrepResult(matches=[])
    return protocol.GrepResult(error="this tool needs GNU grep and head, and the sandbox lacks one")


def _code(error: Exception) -> str:
    return next((code for kind, code in _CODES.items() if isinstance(error, kind)), str(error))


def _explain(error: Exception) -> str:
    if isinstance(error, DeniedError) and error.reason and error.reason.is_policy:
        return adapting.refusal(error)
    if isinstance(error, FileNotFoundError):
        return f"not found: {error}"
    return str(error)


def _crlf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\n", "\r\n")
