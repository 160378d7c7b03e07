"""Real package managers, with nothing but the user's own settings, against mocks on loopback."""

import base64
import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import registries
from agent_programs import installed
from support import PYTHON, need, sh

from jail.plan import untrusted

SECRET = "canary-0123456789"
ENCODED = base64.b64encode(SECRET.encode()).decode()
EVERYTHING = "env; grep -rs '' /run/jail/packages ~/.m2/settings.xml ~/.config/pnpm"

# In the user's files and variables, URL and HOST stand for the registry's.
NPMRC = f"registry=URL/\n//HOST/:_authToken={SECRET}\nfetch-retries=0\naudit=false\n"
NPMRC += "update-notifier=false\n"
PASSWORD = f'username=me\n//HOST/:_password="{ENCODED}"'
LOGIN_URL = f"https://me:{SECRET}@HOST"
NETRC = f"# mine\nmachine {registries.NAME}\n  login me\n  password {SECRET}\n"
YARNRC = f"npmRegistryServer: URL\nnpmAlwaysAuth: true\nnpmAuthToken: {SECRET}\n"
YARNRC += "enableTelemetry: false\n"
CARGO = """[source.crates-io]\nreplace-with = "company"
[registries.company]\nindex = "sparse+URL/"\n"""
MAVEN = f"""<?xml version="1.0" encoding="UTF-8"?><settings xmlns="urn:example">
<mirrors><mirror><id>c</id><mirrorOf>*</mirrorOf><url>URL</url></mirror></mirrors>
<servers><server><id>c</id><username>me</username><password>{SECRET}</password></server></servers>
</settings>"""


class Tool(NamedTuple):
    program: str
    script: str
    registry: object
    last: str
    npm: str | None = None  # The package that it comes from.
    prefix: str | None = None  # The variable that says where .ci/run installed it, or its Node.


def javascript(program, package=None, prefix=None):
    script = f"echo {{}} > package.json; {program} add demo"
    return Tool(program, script, registries.npm, ".tgz", package, prefix)


NPM, PNPM_10 = javascript("npm"), javascript("pnpm", "pnpm@10.34.10")
PNPM_11 = javascript("pnpm", "pnpm@11.29.1", "TEST_NODE")
YARN_1, YARN_4 = javascript("yarn", "yarn@1.22.22"), javascript("yarn", "@yarnpkg/cli-dist@4.19.0")
PIP_INSTALL = f"{sys.executable} -m pip install --retries 0 --disable-pip-version-check -t t demo"
PIP = Tool(sys.executable, PIP_INSTALL, registries.python, ".whl")
UV = Tool("uv", f"uv pip install -p {PYTHON} --target t demo", registries.python, ".whl")
FETCH = "cargo init -q --vcs none --name user; echo 'demo = \"1\"' >> Cargo.toml; cargo fetch"
RUST = Tool("cargo", FETCH, registries.cargo, ".crate", prefix="TEST_CLIENTS")
DOWNLOAD = "go mod download example.com/demo@v1.0.0"
GO = Tool("go", DOWNLOAD, registries.go, ".zip", prefix="TEST_CLIENTS")
VALIDATE = f"""echo "<project><modelVersion>4.0.0</modelVersion><artifactId>user</artifactId>
  <parent>{registries.MAVEN_NAME}</parent></project>" > pom.xml; mvn -q -B validate"""
MVN = Tool("mvn", VALIDATE, registries.maven, ".pom")

SET_UPS = {
    "npm": (NPM, {".npmrc": NPMRC}),
    "npm-password": (NPM, {".npmrc": NPMRC.replace(f"_authToken={SECRET}", PASSWORD)}),
    "npm-variable": (NPM, {".npmrc": NPMRC.replace(SECRET, "${TOKEN}"), "$TOKEN": SECRET}),
    "pnpm-10": (PNPM_10, {".npmrc": NPMRC}),
    "pnpm-10-rc": (PNPM_10, {".config/pnpm/rc": NPMRC}),
    "pnpm-11": (PNPM_11, {".npmrc": NPMRC, ".config/pnpm/config.yaml": "updateNotifier: false"}),
    "pnpm-11-yaml": (
        PNPM_11,
        {
            ".config/pnpm/config.yaml": "updateNotifier: false\nregistry: URL/\n"
            f"_auth:\n  URL:\n    '@':\n      authToken: {SECRET}\n"
        },
    ),
    "yarn-1": (YARN_1, {".npmrc": NPMRC, "$YARN_IGNORE_SCRIPTS": "true"}),
    "yarn-1-yarnrc": (
        YARN_1,
        {".yarnrc": '# yarn\nregistry "URL"\n', ".npmrc": f"//HOST/:_authToken={SECRET}"},
    ),
    "yarn-4": (YARN_4, {".yarnrc.yml": YARNRC}),
    "pip": (PIP, {".config/pip/pip.conf": f"[global]\nindex-url = {LOGIN_URL}/simple\n"}),
    "pip-netrc": (PIP, {"$PIP_INDEX_URL": "URL/simple", ".netrc": NETRC}),
    "uv": (UV, {".config/uv/uv.toml": f'[[index]]\nurl = "{LOGIN_URL}/simple"\ndefault = true'}),
    "uv-variables": (
        UV,
        {"$UV_DEFAULT_INDEX": "our-own=URL/simple", "$UV_INDEX_OUR_OWN_PASSWORD": SECRET},
    ),
    "cargo": (
        RUST,
        {
            ".cargo/config.toml": CARGO,
            ".cargo/credentials.toml": f'[registries.company]\ntoken = "{SECRET}"',
        },
    ),
    "go": (GO, {".config/go/env": "GOPROXY=URL\nGONOSUMDB=example.com\n", ".netrc": NETRC}),
    "maven": (MVN, {".m2/settings.xml": MAVEN}),
    "maven-3.9": (MVN._replace(prefix="TEST_CLIENTS"), {".m2/settings.xml": MAVEN}),
}


def cases(*names):
    for name in names or SET_UPS:
        marks = [] if SET_UPS[name][0] in (NPM, PIP, UV) else [pytest.mark.slow]
        yield pytest.param(*SET_UPS[name], id=name, marks=marks)


@pytest.fixture
def use(registry, site, save, monkeypatch):
    """Sets the user up, and returns the registry and a function that runs a script in a jail."""

    def set_up(tool, settings, **manifest):
        prefixes = [installed(tool.program, tool.npm).parent] if tool.npm else []
        if tool.prefix:
            need(place := os.environ.get(tool.prefix), f"{tool.program}, by {tool.prefix}")
            prefixes.append(Path(place.removesuffix("/bin/node")))
        path = [
            *(f"{p}/bin" for p in prefixes),
            os.environ["PATH"],
            os.path.dirname(sys.executable),
        ]
        monkeypatch.setenv("PATH", ":".join(path))
        need(shutil.which(tool.program), tool.program)
        server = registry(tls=True, secret=SECRET)
        tool.registry(site, server.url, **manifest)
        for name, text in settings.items():
            text = text.replace("URL", server.url).replace("HOST", server.host)
            monkeypatch.setenv(name[1:], text) if name[0] == "$" else save(name, text)

        def run(script=tool.script, allow=(), **more):
            result = sh(
                script, allow_host=[server.host, *allow], read=prefixes, timeout=100, **more
            )
            return result, result.stdout + result.stderr

        return server, run

    return set_up


@pytest.mark.parametrize(("tool", "settings"), list(cases()))
def test_it_downloads_from_the_users_registry_and_never_has_the_login(tool, settings, use):
    server, run = use(tool, settings)
    result, output = run(f"set -e; {tool.script}; {EVERYTHING} || true")
    assert result.exit_code == 0, output
    assert any(path.endswith(tool.last) for path in server.served)
    assert not [denial for denial in result.denials if denial.kind == "network"]
    assert SECRET not in output and ENCODED not in output


@pytest.mark.parametrize(
    ("tool", "settings"),
    list(
        cases("npm", "pnpm-10", "pnpm-11", "yarn-1", "yarn-4", "pip", "uv", "cargo", "go", "maven")
    ),
)
def test_with_untrusted_settings_it_asks_no_registry_and_jail_says_why(tool, settings, use, home):
    server, run = use(tool, settings)
    untrusted.add([str(home / next(iter(settings)).split("/")[0])])
    result, output = run()
    assert result.exit_code != 0 and not server.seen, output
    asked = {denial.target for denial in result.denials if denial.kind == "network"}
    assert asked <= {"stopped-by-jail.invalid:443"}
    assert any("can download nothing" in w and "untrusted clear" in w for w in result.warnings)


@pytest.mark.parametrize(
    ("tool", "settings", "name", "off"),
    [
        (NPM, {".npmrc": NPMRC}, ".npmrc", "ignore-scripts=true\n"),
        pytest.param(
            YARN_1, {".npmrc": NPMRC}, ".yarnrc", "ignore-scripts true\n", marks=pytest.mark.slow
        ),
    ],
    ids=["npm", "yarn-1"],
)
def test_install_scripts_stay_off(tool, settings, name, off, use, ws, save, home):
    _, run = use(tool, settings, scripts={"postinstall": f"touch {ws}/ran"})
    before = (home / name).read_text() if name in settings else ""
    save(name, before + off)
    assert run()[0].exit_code == 0 and not (ws / "ran").exists()
    save(name, before)
    assert run(f"rm -rf node_modules *lock*; {tool.script}")[0].exit_code == 0
    assert (ws / "ran").exists()


@pytest.mark.parametrize(
    ("tool", "settings", "complaint"),
    [
        (NPM, {".npmrc": NPMRC + "before=2001-01-01"}, "No versions"),
        (PIP, SET_UPS["pip-netrc"][1] | {"pip.conf": "[install]\nrequire_hashes=1"}, "hashes"),
        (UV, SET_UPS["uv"][1] | {"$UV_REQUIRE_HASHES": "1"}, "hashes"),
        pytest.param(
            PNPM_11,
            {".npmrc": NPMRC, ".config/pnpm/config.yaml": "minimumReleaseAge: 52560000"},
            "minimumReleaseAge",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            YARN_4,
            {".yarnrc.yml": YARNRC + "npmMinimalAgeGate: 52560000"},
            "quarantined",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["npm", "pip", "uv", "pnpm-11", "yarn-4"],
)
def test_a_safety_setting_still_refuses(tool, settings, complaint, use):
    result, output = use(tool, settings)[1]()
    assert result.exit_code != 0 and complaint in output, output


def test_pip_does_not_pass_over_a_registry_that_is_not_allowed(use, registry, save):
    public, run = use(PIP, {})
    public.secret, private = "", registry(tls=True)
    save(
        "pip.conf", f"[global]\nindex-url={public.url}/simple\nextra-index-url={private.url}/simple"
    )
    result, output = run()
    assert result.exit_code != 0 and not public.seen, output
    assert any(f"--allow-host {private.host}" in warning for warning in result.warnings)
    assert run(allow=[private.host])[0].exit_code == 0 and private.seen


def test_the_project_and_a_lasting_home_win_over_the_user(save, ws):
    need(shutil.which("npm"), "npm")
    save(".npmrc", "registry=https://user.example.com/\nsave-prefix=user\nupdate-notifier=false\n")
    show = "npm config get registry save-prefix"
    assert sh("npm config set save-prefix home", home="project").exit_code == 0
    assert sh(show, home="project").stdout.split() == [
        "registry=https://user.example.com/",
        "save-prefix=home",
    ]
    (ws / "package.json").write_text("{}")
    (ws / ".npmrc").write_text("registry=https://project.example.com/\n")
    assert "project.example.com" in sh(show).stdout


def test_uv_prefers_the_projects_index(use, registry, ws):
    users, run = use(UV, SET_UPS["uv"][1])
    own = registry(tls=True)
    (ws / "uv.toml").write_text(f'[[index]]\nurl = "{own.url}/simple"\ndefault = true')
    assert run(allow=[own.host])[0].exit_code == 0 and own.served and not users.seen


def test_the_registry_in_npmrc_holds_under_agent(save, ws, cli):
    need(shutil.which("npm"), "npm")
    save(".npmrc", "registry=https://npm.example.com/\n")
    (ws / ".npmrc").write_text("update-notifier=false\n")
    done = cli("run", "-p", "agent", "--", "npm", "config", "get", "registry")
    assert done.stdout == "https://npm.example.com/\n"


@pytest.mark.parametrize(("tool", "settings"), list(cases("npm", "pnpm-10")))
def test_a_projects_unset_variable_gives_way_to_the_users_login(tool, settings, use, ws, save):
    server, run = use(tool, settings)
    save(".npmrc", f"//{server.host}/:_authToken={SECRET}\nupdate-notifier=false\naudit=false")
    (ws / ".npmrc").write_text(
        f"registry={server.url}/\n//{server.host}/:_authToken=${{NPM_TOKEN}}"
    )
    result, output = run()
    assert result.exit_code == 0 and server.served, output


@pytest.mark.slow
def test_verify_expects_the_carried_variables(save, cli):
    save(".npmrc", NPMRC.replace("URL", "https://example.com").replace("HOST", "example.com"))
    done = cli("verify", "-p", "dev")
    assert done.returncode == 0, done.stdout + done.stderr
