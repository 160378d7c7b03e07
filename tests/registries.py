"""For each kind of registry, one package named `demo`, and a mock that serves it."""

import base64
import contextlib
import hashlib
import io
import json
import socket
import tarfile
import zipfile

from servers import Handler, serving
from support import git, make_repository

from jail.features.network.owner import connector
from jail.features.network.owner.authority import Authority

NAME = "registry.test"


class Registry(Handler):
    """With `server.secret`, it serves only requests that hold it."""

    def send_head(self):
        login = self.headers.get("Authorization", "")
        if login.startswith("Basic "):
            login = base64.b64decode(login[6:]).decode()
        if self.server.secret not in login:
            return self.reply(401, WWW_Authenticate='Basic realm="mock"')
        self.server.served.append(self.path.partition("?")[0])
        return super().send_head()


@contextlib.contextmanager
def mocks(site, tmp_path, monkeypatch):
    """Gives a function that starts a mock under NAME, which only this process can resolve."""
    authority, look_up = Authority(), socket.getaddrinfo
    (tmp_path / "host-ca.pem").write_text(authority.certificate)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "host-ca.pem"))

    def only_loopback(host, *arguments, **more):
        assert host in (NAME, "127.0.0.1")
        return look_up("127.0.0.1", *arguments, **more)

    def start(tls, secret="", issuer=authority, name=NAME):
        context = issuer.context_for(NAME) if tls else None
        server = stack.enter_context(serving(site, context, Registry))
        server.secret, server.served, server.host = secret, [], f"{name}:{server.port}"
        server.url = f"{'https' if tls else 'http'}://{server.host}"
        return server

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    # As if the name led to a public address.
    monkeypatch.setattr(connector, "allowed_addresses", lambda rules, name, addresses: addresses)
    with contextlib.ExitStack() as stack:
        yield start


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def _zip(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


def _tarball(files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return data.getvalue()


def plain(site, url):
    _write(site / "demo", "hello")


def repository(site, url):
    (site / "source").mkdir()
    make_repository(site / "source")
    git("clone", "-q", "--bare", site / "source", site / "demo.git")
    git("update-server-info", cwd=site / "demo.git")


def python(site, url):
    files = {
        "demo-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: demo\nVersion: 1",
        "demo-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true",
        "demo-1.dist-info/RECORD": "",
    }
    _write(site / "simple/demo/demo-1-py3-none-any.whl", _zip(files))


def npm(site, url, **manifest):
    package = {"name": "demo", "version": "1.0.0", **manifest}
    tarball = _tarball({"package/package.json": json.dumps(package)})
    dist = {"tarball": f"{url}/demo.tgz", "shasum": hashlib.sha1(tarball).hexdigest()}
    index = {
        "name": "demo",
        "dist-tags": {"latest": "1.0.0"},
        "versions": {"1.0.0": package | {"dist": dist}},
        "time": {"1.0.0": "2020-01-01T00:00:00Z"},
    }
    _write(site / "demo.tgz", tarball)
    _write(site / "demo", json.dumps(index))


def cargo(site, url):
    manifest = '[package]\nname = "demo"\nversion = "1.0.0"\n'
    crate = _tarball({"demo-1.0.0/Cargo.toml": manifest, "demo-1.0.0/src/lib.rs": ""})
    entry = {"name": "demo", "vers": "1.0.0", "deps": [], "features": {}}
    _write(site / "config.json", json.dumps({"dl": url + "/{crate}.crate", "auth-required": True}))
    _write(site / "de/mo/demo", json.dumps(entry | {"cksum": hashlib.sha256(crate).hexdigest()}))
    _write(site / "demo.crate", crate)


def go(site, url):
    module, versions = "module example.com/demo\n", site / "example.com/demo/@v"
    _write(versions / "v1.0.0.info", '{"Version": "v1.0.0"}')
    _write(versions / "v1.0.0.mod", module)
    _write(versions / "v1.0.0.zip", _zip({"example.com/demo@v1.0.0/go.mod": module}))


MAVEN_NAME = "<groupId>test</groupId><artifactId>demo</artifactId><version>1</version>"


def maven(site, url):
    pom = f"<project><modelVersion>4.0.0</modelVersion>{MAVEN_NAME}<packaging>pom</packaging>"
    _write(site / "test/demo/1/demo-1.pom", pom + "</project>")


def apt(site, url):
    deb = b"only downloaded"
    entry = "Package: demo\nVersion: 1\nArchitecture: all\nFilename: demo.deb\n"
    entry += f"Size: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n"
    _write(site / "Packages", entry)
    _write(site / "demo.deb", deb)
