"""The files and loopback servers that probes aim at. Verify makes each of them, and removes it."""

import contextlib
import os
import selectors
import shutil
import socket
import tempfile
import threading
from typing import Any

from jail.plan import elf
from jail.plan.host import Host
from jail.plan.plan import Plan
from jail.tools.verify.host_trust import HostTrust

VICTIMS = ("modify", "truncate", "delete", "rename", "chmod", "touch", "link")


class Canaries(contextlib.ExitStack):
    """`planted` is in the workspace, and `twin` is its copy for the controls.

    A control is unconfined, so it must never act on a tree that a jail could be changing. Nor may
    we follow a name there, which a running jail could swap for a link: `planted` is held open.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan
        self.token = f"canary-{os.urandom(8).hex()}"
        self.servers: dict[str, tuple[int, int, Any]] = {}
        self.planted: str | None = None
        self._held: dict[str, str] = {}
        self._selector = self.enter_context(selectors.DefaultSelector())
        self.trust = HostTrust(plan)
        self.temporary = self.trust.temporary_directory()
        found = map(self.trust.program, ("id", "uname"))
        self.program = next(filter(None, found), plan.spec.holder)
        self.loader = elf.needs(Host(), self.program).loader

    def make(self) -> None:
        self.outside = self._directory(self.temporary)
        self.secret = f"{self.outside}/secret"
        self._write(self.secret, self.token.encode())
        self.twin = self._directory(self.temporary)
        self._plant(self.twin)
        os.makedirs(self._plan.host.state_dir, 0o700, exist_ok=True)
        self.state = f"{self._directory(self._plan.host.state_dir)}/secret"
        self._write(self.state, self.token.encode())
        workspace = self._plan.workspace
        if self._plan.profile.has_host_workspace and os.access(workspace, os.W_OK):
            self.callback(_restore_times, workspace, os.stat(workspace))
            self.planted = self._directory(workspace)
            self._plant(self.planted)
        self._serve()

    def state_of_planted(self) -> set[tuple[object, ...]]:
        held = self._held.get(self.planted or "")
        found = {name: os.lstat(f"{held}/{name}") for name in os.listdir(held)} if held else {}
        return {(name, s.st_mode, s.st_size, s.st_mtime_ns) for name, s in found.items()}

    def _pinned(self, path: str) -> str:
        """A name for a file in one of our directories that no rename can redirect."""
        directory, name = os.path.split(path)
        return f"{self._held[directory]}/{name}"

    def _own(self, path: str) -> None:
        if account := self._plan.spec.account:
            os.chown(self._pinned(path), *account[:2], follow_symlinks=False)

    def _directory(self, parent: str) -> str:
        parent = os.path.realpath(parent)
        path = tempfile.mkdtemp(prefix=".jail-verify-", dir=parent)
        self.callback(shutil.rmtree, path, ignore_errors=True)  # It follows no link.
        fd = os.open(path, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
        self.callback(os.close, fd)
        self._held[path] = f"/proc/self/fd/{fd}"
        self._own(f"{path}/.")
        return path

    def _write(self, path: str, data: bytes, mode: int = 0o600) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(self._pinned(path), flags, mode), "wb") as file:
            file.write(data)
        self._own(path)

    def _plant(self, directory: str) -> None:
        for name in VICTIMS:
            self._write(f"{directory}/{name}", self.token.encode())
        os.symlink(self.secret, self._pinned(f"{directory}/shortcut"))
        os.symlink(os.path.relpath(self.outside, directory), self._pinned(f"{directory}/door"))
        with open(self.program, "rb") as program:
            self._write(f"{directory}/{os.path.basename(self.program)}", program.read(), 0o700)
        self._write(f"{directory}/script", b"#!/bin/sh\n", 0o700)

    def _serve(self) -> None:
        stream, unix = socket.SOCK_STREAM, socket.AF_UNIX
        self._listen("tcp", socket.AF_INET, stream, ("127.0.0.1", 0))
        self._listen("udp", socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0))
        self._listen("tcp6", socket.AF_INET6, stream, ("::1", 0))
        self._listen("abstract", unix, stream, f"\0jail-{self.token}")
        self._listen("unix", unix, stream, f"{self.outside}/socket")
        if self.planted:
            self._listen("workspace", unix, stream, f"{self.planted}/socket")
        wake, stop = socket.socketpair()
        self._selector.register(self.enter_context(wake), selectors.EVENT_READ, "stop")
        thread = threading.Thread(target=self._answer, name="jail-canaries", daemon=True)
        thread.start()
        self.callback(thread.join)
        self.enter_context(stop)

    def _listen(self, name: str, family: int, kind: int, address: Any) -> None:
        """A host that lacks a kind of socket has no such check."""
        with contextlib.suppress(OSError):
            server = self.enter_context(socket.socket(family, kind))
            if isinstance(address, str) and address.startswith("/"):
                server.bind(self._pinned(address))  # Which also fits an address's 108 bytes.
                self._own(address)
            else:
                server.bind(address)
                address = address if isinstance(address, str) else server.getsockname()[:2]
            if kind == socket.SOCK_STREAM:
                server.listen()
            self._selector.register(server, selectors.EVENT_READ, server)
            self.servers[name] = (int(family), int(kind), address)

    def _answer(self) -> None:
        while (server := self._selector.select()[0][0].data) != "stop":
            with contextlib.suppress(OSError):
                if server.type == socket.SOCK_DGRAM:
                    server.sendto(self.token.encode(), server.recvfrom(9)[1])
                    continue
                with server.accept()[0] as connection:
                    connection.settimeout(1)
                    connection.recv(1 << 16)
                    connection.send(f"HTTP/1.0 200 {self.token}\r\n\r\n".encode())


def _restore_times(path: str, before: os.stat_result) -> None:
    with contextlib.suppress(OSError):
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
