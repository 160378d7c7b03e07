"""Other sandboxes, each running `true` closed as tightly as its basic use allows, if installed."""

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from timing import Work, plain

_SYSTEM = [path for path in ("/usr", "/lib", "/lib64", "/bin", "/etc") if os.path.exists(path)]


def libraries(*command: str, read: str = "/usr") -> Iterator[tuple[str, Work]]:
    """These make a new sandbox for each call, without namespaces. It can also read `read`."""
    argv, readable = list(command) or [shutil.which("true") or "true"], [*_SYSTEM, read]
    with contextlib.suppress(ImportError):
        import sandlock

        def with_sandlock() -> None:
            assert sandlock.Sandbox(fs_readable=readable).run(argv).success

        yield "sandlock", with_sandlock
    with contextlib.suppress(ImportError):
        import nono_py

        def with_nono() -> None:
            grants = nono_py.CapabilitySet()
            for path in readable:
                grants.allow_path(path, nono_py.AccessMode.READ)
            grants.block_network()
            assert nono_py.sandboxed_exec(grants, argv, cwd=read).exit_code == 0

        yield "nono-py", with_nono


def firejail() -> Iterator[tuple[str, Work]]:
    if program := shutil.which("firejail"):
        yield "firejail", lambda: plain([program, "--quiet", "--net=none", "true"])
    else:
        print("(firejail is not installed)")


def codex(home: str) -> Iterator[tuple[str, Work]]:
    """The native program that `make bench` installs, without the Node script that starts it.

    It is an agent and may call home, so it gets a network namespace with only loopback, an empty
    home and no keys. That namespace is not its own cost, so it is also timed alone.
    """
    found = Path(sys.prefix).glob("node_modules/@openai/codex-linux-*/vendor/*/bin/codex")
    if not (program := next(found, None)):
        print("(Codex is not installed)")
        return
    offline = ["unshare", "--map-current-user", "--net"]
    env = {"PATH": "/usr/bin:/bin", "HOME": home, "CODEX_HOME": home}
    yield "Codex", lambda: plain([*offline, str(program), "sandbox", "--", "true"], env)
    yield "of which its namespace", lambda: plain([*offline, "true"], env)


def sandbox_runtime(scratch: str) -> Iterator[tuple[str, Work]]:
    if srt := shutil.which("srt"):
        settings = {
            "network": {"allowedDomains": [], "deniedDomains": []},
            "filesystem": {"denyRead": [], "allowWrite": [], "denyWrite": []},
        }
        with open(path := f"{scratch}/srt.json", "w") as file:
            json.dump(settings, file)
        yield "sandbox-runtime", lambda: plain([srt, "--settings", path, "true"])


def working(works: Iterator[tuple[str, Work]]) -> dict[str, Work]:
    found = {}
    for name, work in works:
        try:
            work()
            found[name] = work
        except Exception as error:
            print(f"({name} is installed but does not run here: {error!r:.100})")
    return found
