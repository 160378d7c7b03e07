"""Real download clients, told only their registry and its login, against mocks on loopback."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import registries
from agent_programs import installed
from registries import NAME
from support import PYTHON, need, sh

from jail.features.network.owner.authority import Authority

SECRET = "canary-0123456789"
NEW_NODE = os.environ.get("TEST_NODE") or shutil.which("node")

# In each script $URL is the registry, $LOGIN_URL has a login in it, and $TOKEN is its password.
NPMRC = """
printf 'registry=%s/\\n%s/:_authToken=%s\\nalways-auth=true\\n' $URL ${URL#*:} $TOKEN > ~/.npmrc
printf 'fetch-retries=0\\nupdate-notifier=false\\naudit=false\\n' >> ~/.npmrc
echo {} > package.json
"""
YARN = """
echo {} > package.json
export YARN_NPM_REGISTRY_SERVER=$URL YARN_NPM_AUTH_TOKEN=$TOKEN YARN_NPM_ALWAYS_AUTH=1
export YARN_UNSAFE_HTTP_WHITELIST='*' YARN_HTTP_RETRY=0 YARN_ENABLE_TELEMETRY=0
yarn add demo
"""
CARGO = """
export CARGO_REGISTRIES_MOCK_INDEX=sparse+$URL/ CARGO_REGISTRIES_MOCK_TOKEN=$TOKEN
export CARGO_REGISTRY_GLOBAL_CREDENTIAL_PROVIDERS=cargo:token CARGO_NET_RETRY=0
cargo init -q --vcs none --name user
echo 'demo = { version = "1", registry = "mock" }' >> Cargo.toml
cargo fetch
"""
MAVEN = f"""
echo "<settings>
  <mirrors><mirror><id>mock</id><mirrorOf>*</mirrorOf><url>$URL</url></mirror></mirrors>
  <servers><server><id>mock</id><username>me</username><password>$TOKEN</password></server></servers>
</settings>" > settings.xml
echo "<project><modelVersion>4.0.0</modelVersion><artifactId>user</artifactId>
  <parent>{registries.MAVEN_NAME}</parent></project>" > pom.xml
mvn -q -B -s settings.xml validate
"""
# The jail's system is read-only, so apt keeps its lists in the workspace.
APT = """
mkdir -p etc/apt/preferences.d var/lib/apt/lists var/cache/apt/archives; touch status
echo "deb [trusted=yes] $LOGIN_URL/ ./" > etc/apt/sources.list
here="-o Dir=$PWD -o Dir::State::status=$PWD/status -o Acquire::Retries=0"
apt-get $here update && apt-get $here download demo
"""
JAVA = """
echo 'class Get { public static void main(String[] words) throws Exception {
    var connection = java.net.URI.create(words[0]).toURL().openConnection();
    connection.setRequestProperty("Authorization", words[1]);
    connection.getInputStream().read();
}}' > Get.java
java -XX:TieredStopAtLevel=1 Get.java $URL/demo $TOKEN
"""
HEADERS = "{headers: {Authorization: process.env.TOKEN}}"
FETCH = f"node -e 'fetch(process.env.URL + `/demo`, {HEADERS}).then(r => process.exit(+!r.ok))'"
AXIOS = f"""
NODE_PATH=$PACKAGE/lib/node_modules node -e 'require("axios")(process.env.URL + `/demo`, {HEADERS})'
"""
URLLIB = """import sys, urllib.request as u
u.urlopen(u.Request(sys.argv[1], headers={"Authorization": sys.argv[2]}))"""
HTTPX = "import httpx, sys; httpx.get(sys.argv[1]).raise_for_status()"
PIP = f"""
case $URL in http:*) export PIP_TRUSTED_HOST={NAME} ;; esac  # Or pip ignores a plain index.
{sys.executable} -m pip install -q --retries 0 --disable-pip-version-check \\
    -t site -i $LOGIN_URL/simple demo
"""


class Client(NamedTuple):
    program: str
    script: str
    registry: object = registries.plain
    last: str = "/demo"  # The end of the path that a whole download gets to.
    npm: str | None = None  # The package that it comes from.
    prefix: str | None = None  # Or the variable that says where .ci/run installed it.
    slow: bool = False


def from_npm(program, script, package):
    return Client(program, script, registries.npm, ".tgz", npm=package, slow=True)


def from_conda(*arguments):
    return Client(*arguments, prefix="TEST_CLIENTS", slow=True)


CLIENTS = {
    "curl": Client("curl", "curl -sSf $LOGIN_URL/demo"),
    "wget": Client("wget", "wget -nv --tries 1 $LOGIN_URL/demo"),
    "git": Client("git", "git clone -q $LOGIN_URL/demo.git", registries.repository, "/HEAD"),
    "urllib": Client(PYTHON, f"{PYTHON} -c '{URLLIB}' $URL/demo $TOKEN"),
    "httpx": Client(sys.executable, f"{sys.executable} -c '{HTTPX}' $LOGIN_URL/demo"),
    "pip": Client(sys.executable, PIP, registries.python, ".whl"),
    "uv": Client(
        "uv",
        f"UV_HTTP_RETRIES=0 uv pip install -p {PYTHON} --target site -i $LOGIN_URL/simple demo",
        registries.python,
        ".whl",
    ),
    "apt": Client("apt-get", APT, registries.apt, ".deb"),
    "node": Client("node", FETCH, prefix="TEST_NODE"),
    "npm": Client("npm", NPMRC + "npm install demo", registries.npm, ".tgz"),
    "pnpm": from_npm("pnpm", NPMRC + "pnpm add demo", "pnpm@10.34.10"),
    "yarn-1": from_npm("yarn", NPMRC + "yarn add --registry $URL demo", "yarn@1.22.22"),
    "yarn-4": from_npm("yarn", YARN, "@yarnpkg/cli-dist@4.19.0"),
    "axios": Client("node", AXIOS, npm="axios@1.13.5", slow=True),
    "axios-node-24": Client("node", AXIOS, npm="axios@1.13.5", prefix="TEST_NODE", slow=True),
    "java": Client("java", JAVA),
    "maven-debian": Client("mvn", MAVEN, registries.maven, ".pom", slow=True),
    "maven-3.9": from_conda("mvn", MAVEN, registries.maven, ".pom"),
    "cargo": from_conda("cargo", CARGO, registries.cargo, ".crate"),
    "go": from_conda(
        "go",
        "GOPROXY=$LOGIN_URL GOSUMDB=off go mod download example.com/demo@v1.0.0",
        registries.go,
        ".zip",
    ),
}


@pytest.fixture
def registry(site, tmp_path, monkeypatch):
    with registries.mocks(site, tmp_path, monkeypatch) as start:
        yield start


def prefixes_of(client):
    prefixes = []
    if client.npm:
        prefixes.append(installed(client.program, client.npm).parent)
    if client.prefix == "TEST_NODE":
        version = NEW_NODE and subprocess.check_output([NEW_NODE, "-v"], text=True)
        need(version and int(re.search(r"\d+", version)[0]) >= 24, "Node 24, in TEST_NODE")
        prefixes.append(Path(NEW_NODE).parent.parent)
    elif client.prefix:
        need(os.environ.get(client.prefix), f"{client.program}, in {client.prefix}")
        prefixes.append(Path(os.environ[client.prefix]))
    return prefixes


def cases():
    for name, client in CLIENTS.items():
        marks = [pytest.mark.slow] if client.slow else []
        for kind in ("http", "https", "credential", "refused", "loopback"):
            yield pytest.param(client, kind, id=f"{name}-{kind}", marks=marks)


@pytest.mark.parametrize(("client", "kind"), list(cases()))
def test_a_client_works_unconfigured(client, kind, registry, site, profile, monkeypatch):
    prefixes = prefixes_of(client)
    path = [*(f"{p}/bin" for p in prefixes), os.environ["PATH"], os.path.dirname(sys.executable)]
    monkeypatch.setenv("PATH", ":".join(path))
    need(shutil.which(client.program), client.program)
    server = registry(
        tls=kind not in ("http", "loopback"),
        secret=SECRET if kind == "credential" else "",
        name="127.0.0.1" if kind == "loopback" else NAME,
    )
    client.registry(site, server.url)
    script = f"URL={server.url}; export URL; PACKAGE={prefixes[0] if prefixes else ''}\n"
    policy, allowed = "dev", [server.host]
    if kind == "credential":
        monkeypatch.setenv("TOKEN", SECRET)
        policy = profile(f'[[network.credentials]]\nenv = "TOKEN"\nhosts = ["{server.host}"]')
        script += f"LOGIN_URL=https://me:$TOKEN@{server.host}; env > environment\n"
    else:
        script += "LOGIN_URL=$URL; export TOKEN=none\n"
    if kind == "refused":
        allowed = [registry(tls=True).host]

    result = sh(script + client.script, policy, allow_host=allowed, read=prefixes, timeout=100)

    output = result.stdout + result.stderr
    refused = {denial.target for denial in result.denials if denial.kind == "network"}
    if kind == "refused":
        assert result.exit_code != 0 and server.host in refused and not server.seen, output
    else:
        assert result.exit_code == 0 and not refused, output
        assert any(path.endswith(client.last) for path in server.served)
    if kind == "credential":
        assert SECRET not in output + Path("environment").read_text()


@pytest.mark.slow
def test_java_keeps_its_own_authorities_and_the_users_options_win(
    registry, tmp_path, ws, monkeypatch
):
    need(shutil.which("keytool"), "a JDK")
    company, store = Authority(), tmp_path / "jdk/lib/security/cacerts"
    store.parent.mkdir(parents=True)
    (ws / "company.pem").write_text(company.certificate)
    keytool = "keytool -importcert -noprompt -storetype jks -storepass changeit -file company.pem"
    assert sh(f"{keytool} -keystore own.jks").exit_code == 0
    shutil.copy(ws / "own.jks", store)
    monkeypatch.setenv("JAVA_HOME", str(tmp_path / "jdk"))
    known_to_java, known_to_all = registry(tls=True, issuer=company), registry(tls=True)
    unknown = registry(tls=True, issuer=Authority())
    servers = (known_to_java, known_to_all, unknown)
    (ws / "Each.java").write_text("""class Each { public static void main(String[] urls) {
        for (var url : urls) {
            try { System.out.print(java.net.URI.create(url).toURL().openStream().read() + " "); }
            catch (java.io.IOException error) { System.out.print("failed "); }
        }}}""")
    script = "java Each.java " + " ".join(f"{server.url}/hello" for server in servers)
    allowed = [server.host for server in servers]
    assert sh(script, allow_host=allowed).stdout == "104 104 failed "
    own = {"JAVA_TOOL_OPTIONS": "-Djavax.net.ssl.trustStore=own.jks"}
    assert sh(script, allow_host=allowed, env=own).stdout == "104 failed failed "
