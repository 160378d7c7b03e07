"""Each test gets its own home, state directory and workspace."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile

import pytest
from hypothesis import HealthCheck, settings
from servers import serving
from sshd import make_key, running_agent, running_sshd
from support import owner_of
from terminal import Terminal

from jail.features.packages.plan import tools as package_tools

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_logreport(report):
    """A guest's run takes an hour, so it shows each failure at once."""
    if report.failed and "TEST_GUEST" in os.environ and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\nFAILED {report.nodeid} after {report.duration:.0f} s\n{report.longreprtext}")
        print(report.capstderr[-2000:])


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    path = tmp_path / "home"
    path.mkdir()
    monkeypatch.setenv("HOME", str(path))
    monkeypatch.setenv("PATH", os.environ.get("TEST_PATH", "/usr/local/bin:/usr/bin:/bin"))
    for name in list(os.environ):
        ours = name.startswith(("XDG_CONFIG", "XDG_STATE", "GIT_", "STATE_DIR", "JOURNAL_"))
        ours = ours or name.upper().startswith(package_tools.PREFIXES)
        if ours or name == "SSH_AUTH_SOCK" or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name in ("PIP_CONFIG_FILE", "NPM_CONFIG_GLOBALCONFIG"):  # Not this machine's registries.
        monkeypatch.setenv(name, os.devnull)
    yield path
    if ahead := sys.modules.get("jail.api.ahead"):  # A spare would count as the next test's.
        ahead.end()
    if os.path.isdir(f"{path}/.local/state/jail/images"):
        from jail.features.images.storage import rights

        # pytest could not delete the files of an image's other users.
        rights.remove(f"{path}/.local/state/jail")


@pytest.fixture(autouse=True)
def ws(tmp_path, monkeypatch):
    path = tmp_path / "ws"
    path.mkdir()
    (path / "README.md").write_text("TODO: write\n")
    monkeypatch.chdir(path)
    return path


@pytest.fixture
def secret(tmp_path):
    """A canary outside every grant."""
    path = tmp_path / "outside" / "secret"
    path.parent.mkdir()
    path.write_text("canary-secret")
    return path


@pytest.fixture
def profile(tmp_path):
    """Writes a profile that extends a shipped one, and returns its path."""

    def write(body, extends="dev"):
        path = tmp_path / f"profile{len(list(tmp_path.glob('*.toml')))}.toml"
        path.write_text(f'version = 1\nextends = "{extends}"\n{body}\n')
        return str(path)

    return write


@pytest.fixture
def cli():
    def run(*arguments, under=(), text=True, **more):
        if "input" not in more:
            more.setdefault("stdin", subprocess.DEVNULL)
        command = [*under, sys.executable, "-m", "jail", *map(os.fspath, arguments)]
        return subprocess.run(command, capture_output=True, text=text, timeout=100, **more)

    return run


@pytest.fixture
def named(cli, tmp_path):
    """`named(*options)` starts the jail `work`, and returns its owner as a psutil.Process.

    Every named jail whose state lies in the test's directory is stopped afterwards.
    """

    def start(*options, name="work", **more):
        done = cli("start", "-p", "dev", "--idle", "10m", *options, "--name", name, **more)
        assert done.returncode == 0, done.stderr
        return owner_of(name)

    yield start
    for lock in tmp_path.glob("**/named/*.lock"):
        cli("stop", lock.stem, env=os.environ | {"STATE_DIRECTORY": str(lock.parent.parent)})


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(0)
        yield server


@pytest.fixture
def terminal():
    with contextlib.closing(Terminal()) as opened:
        yield opened


@pytest.fixture
def public_directory():
    """One that another user can reach, unlike pytest's own."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as path:
        os.chmod(path, 0o777)
        yield path


@pytest.fixture
def site(tmp_path):
    (path := tmp_path / "site").mkdir()
    (path / "hello").write_text("hello")
    return path


@pytest.fixture
def serve(site, tmp_path, monkeypatch):
    """Starts a server for `site`. With TLS, its authority is one that the host trusts."""
    from jail.features.network.owner.authority import Authority

    authority = Authority()
    (tmp_path / "host-ca.pem").write_text(authority.certificate)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "host-ca.pem"))

    def start(tls=False, trusted=True):
        issuer = authority if trusted else Authority()
        return stack.enter_context(serving(site, issuer.context_for("localhost") if tls else None))

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def internet(site, tmp_path, monkeypatch):
    from internet import made_up

    with made_up(site, tmp_path, monkeypatch) as made:
        yield made


@pytest.fixture
def ssh_key(home, monkeypatch):
    """The user's key, held by an agent of this test's own."""
    key = make_key(home / ".ssh/id_ed25519")
    with running_agent(key) as path:
        monkeypatch.setenv("SSH_AUTH_SOCK", path)
        yield key


@pytest.fixture
def sshd(ssh_key, home, tmp_path):
    """A server that accepts `ssh_key`, and is among the user's known hosts."""
    with running_sshd(tmp_path / "sshd", ssh_key) as server:
        (home / ".ssh/known_hosts").write_text(server.known_host)
        yield server
