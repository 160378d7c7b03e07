"""What a plan takes from each tool's settings, on made-up machines."""

import base64
import subprocess
import sys
import tomllib

import pytest
from fake_host import DEBIAN, DIRECTORY, PROGRAM, FakeHost, link

from jail import Profile
from jail.features.network.plan import egress
from jail.features.packages.plan import formats
from jail.features.packages.plan.planning import Carried, PackagePlanner
from jail.features.packages.plan.tools import COPIES, MAVEN_SETTINGS
from jail.plan.phases import plan
from jail.plan.planner import JailDraft
from jail.policy.options import Request

HOME, WS = "/home/alice", "/home/alice/work/project"
SECRET = "canary-0123456789"
ENCODED = base64.b64encode(f"me:{SECRET}".encode()).decode()
URL, LOGIN_URL = "https://example.com/r", f"https://me:{SECRET}@example.com/r"


def host_with(files, variables=None):
    files = {name.replace("~", HOME): text for name, text in files.items()}
    return FakeHost(DEBIAN | {WS: DIRECTORY} | files, variables)


def planned(files, variables=None, **more):
    more = {"allow_exec": None, "allow_hosts": ("example.com",), "settings": ("packages",)} | more
    return plan(Request(Profile(**more), WS), host_with(files, variables))


def copy(made, name):
    path = name if name.startswith("/") else f"{COPIES}/{name}"
    return next(step.source for step in made.spec.steps if step.target == path)


def problems(made):
    return " ".join(text for _, text in made.facts[Carried].problems)


def maven(servers="", more=""):
    mirror = f"<mirrors><mirror><id>c</id><mirrorOf>*</mirrorOf><url>{URL}</url></mirror></mirrors>"
    server = f"<servers><server><id>c</id>{servers}</server></servers>"
    return f"<settings>{more or mirror}{server}</settings>"


LOGINS = {
    "npm-auth": ({"~/.npmrc": f"registry={URL}\n_auth={ENCODED}\notp={SECRET}"}, {}),
    "npm-url": ({"~/.npmrc": f"@our:registry={LOGIN_URL}\nproxy={LOGIN_URL}"}, {}),
    "npm-moved": ({"/c/rc": f"registry={LOGIN_URL}"}, {"NPM_CONFIG_USERCONFIG": "/c/rc"}),
    "npm-variables": ({}, {"npm_config_//example.com/:_auth": ENCODED}),
    "corepack": ({}, {"COREPACK_NPM_REGISTRY": LOGIN_URL}),
    "pnpm": ({"~/.config/pnpm/auth.ini": f"//example.com/:_auth={ENCODED}"}, {}),
    "pnpm-registries": ({"~/.config/pnpm/config.yaml": f"registries:\n  '@a': {LOGIN_URL}"}, {}),
    "yarn-scope": (
        {
            "~/.yarnrc.yml": f"npmScopes:\n a:\n  npmRegistryServer: {URL}\n"
            "  npmAuthIdent: me:${T}"
        },
        {"T": SECRET},
    ),
    "yarn-above": (
        {"~/work/.yarnrc.yml": f"npmRegistries:\n //example.com:\n  npmAuthIdent: {ENCODED}"},
        {},
    ),
    "pip-system": ({"/etc/pip.conf": f"[global]\nextra-index-url =\n  {URL}\n  {LOGIN_URL}"}, {}),
    "uv-pip": ({"/etc/uv/uv.toml": f'publish-url="{LOGIN_URL}"\npip.index-url="{LOGIN_URL}"'}, {}),
    "uv-stored": (
        {
            "~/.local/share/uv/credentials/credentials.toml": f'[[credential]]\nservice = "{URL}"\n'
            f'username = "me"\npassword = "{SECRET}"'
        },
        {},
    ),
    "cargo": (
        {"~/.cargo/config": f'env.KEY = "{SECRET}"\nregistry.token = "{SECRET}"'},
        {
            "CARGO_REGISTRIES_A_INDEX": f"sparse+{URL}",
            "CARGO_REGISTRIES_A_TOKEN": f"Basic {ENCODED}",
        },
    ),
    "go": ({}, {"GOPROXY": f"{LOGIN_URL}|direct", "GOFLAGS": f"-ldflags=-X=k={SECRET}"}),
    "maven": (
        {"~/.m2/settings.xml": maven("<username>me</username><password>${env.T}</password>")},
        {"T": SECRET},
    ),
}


@pytest.mark.parametrize(("files", "variables"), LOGINS.values(), ids=LOGINS)
@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_login_goes_to_the_proxy_and_nowhere_else(files, variables, saved):
    made = planned({name: saved(text) for name, text in files.items()}, variables)
    assert {(each.host, each.value) for each in egress.of(made).logins} == {
        ("example.com", f"Basic {ENCODED}")
    }
    everything = repr((made.spec, made.env, made.warnings, egress.of(made), problems(made)))
    assert SECRET not in everything and ENCODED not in everything and not problems(made)
    assert not egress.of(planned(files, variables, allow_hosts=("other.example.com",))).logins
    assert not egress.of(planned(files, variables, settings=())).logins


@pytest.mark.parametrize(
    ("files", "stop", "cause"),
    [
        ({"~/.npmrc": "registry=https://${UNSET}/"}, "npm_config_offline", "not set"),
        ({"~/.npmrc": f"registry={URL}?key={SECRET}"}, "npm_config_offline", "query"),
        (
            {"~/.npmrc": f"registry=https://me:{SECRET}/x@example.com"},
            "npm_config_offline",
            "sense",
        ),
        ({"~/.npmrc": "#" * (1 << 21)}, "npm_config_offline", "1 MiB"),
        ({"~/.npmrc": link(f"{WS}/rc"), f"{WS}/rc": "a=b"}, "npm_config_offline", "could write"),
        ({"~/.yarnrc.yml": f"a: [{SECRET}"}, "YARN_ENABLE_NETWORK", ".yarnrc.yml"),
        ({"~/.yarnrc.yml": "npmScopes: [a]"}, "YARN_ENABLE_NETWORK", ".yarnrc.yml"),
        ({"/etc/pip.conf": SECRET}, "PIP_INDEX_URL", "/etc/pip.conf"),
        (
            {"/etc/pip.conf": "[global]\nfind-links=/w", "/w": DIRECTORY},
            "PIP_INDEX_URL",
            "--read /w",
        ),
        (
            {"/etc/pip.conf": f"[global]\nextra-index-url=http://me:{SECRET}@example.com"},
            "PIP_INDEX_URL",
            "HTTPS",
        ),
        (
            {"/etc/pip.conf": "[global]\nconstraint=/c", "/c": f"a @ {LOGIN_URL}"},
            "PIP_INDEX_URL",
            "--read /c",
        ),
        ({"/etc/uv/uv.toml": "index = 3"}, "UV_OFFLINE", "uv.toml"),
        ({"~/.cargo/config.toml": 'include = ["a.toml"]'}, "CARGO_NET_OFFLINE", "includes"),
        ({"~/.cargo/config.toml": "registries = [{}]"}, "CARGO_NET_OFFLINE", "sense"),
        (
            {"~/.config/go/env": f"GOPROXY=http://a:{SECRET}@example.com,direct"},
            "GONOPROXY",
            "HTTPS",
        ),
    ],
)
def test_what_cannot_be_carried_stops_that_tool(files, stop, cause):
    made = planned(files)
    assert stop in made.env and stop not in planned({}).env
    assert cause in problems(made) and SECRET not in repr((made.spec, made.env, problems(made)))


def test_a_granted_directory_and_plain_constraints_are_carried():
    settings = "[global]\nfind-links=/w\nconstraint=/c"
    limits = f"# {SECRET}\na>=1,<2 ; python_version < '4'\nb==1 \\\n --hash=sha256:ab\n"
    made = planned({"/etc/pip.conf": settings, "/w": DIRECTORY, "/c": limits}, read=("/w",))
    assert not problems(made) and SECRET not in repr(made.spec)
    assert "a>=1,<2" in copy(made, copy(made, "pip/pip.conf").split()[-1])


def test_maven_does_not_pass_over_a_repository():
    def settings(host, login=""):
        repository = f"<repository><id>c</id><url>https://{host}/r</url></repository>"
        profile = f"<id>p</id><repositories>{repository}</repositories>"
        profile += f"<properties><key>{SECRET}</key></properties>"
        more = f"<profiles><profile>{profile}</profile></profiles>"
        more += "<activeProfiles><activeProfile>p</activeProfile></activeProfiles>"
        return copy(planned({"~/.m2/settings.xml": maven(login, more)}), MAVEN_SETTINGS)

    assert URL in settings("example.com") and SECRET not in settings("example.com")
    assert "stopped-by-jail" in settings("other.example.com")
    assert "stopped-by-jail" in settings("example.com", "<password>{c2VjcmV0}</password>")


def test_the_user_wins_over_the_system_whose_login_is_hidden():
    system = f"registry={LOGIN_URL}\nignore-scripts\n"
    files = {
        "/usr/bin/node": PROGRAM,
        "/usr/etc/npmrc": system,
        "~/.npmrc": "registry=https://a.example.com",
    }
    made = planned(files)
    kept = {"registry": "https://a.example.com", "ignore-scripts": "true"}
    assert formats.parse_npmrc(copy(made, "npmrc")) == kept
    assert not made.rules["/usr/etc/npmrc"].visible


def test_uv_searches_the_users_indexes_first():
    index = '[[index]]\nurl = "https://{}.example.com"\ndefault = {}\n'.format
    files = {
        "/etc/uv/uv.toml": index("c", "false") + index("d", "true"),
        "~/.config/uv/uv.toml": "exclude-newer = 2020-01-01T00:00:00Z\n" + index("a", "true"),
    }
    kept = tomllib.loads(copy(planned(files), "uv/uv.toml"))
    assert [each["url"][8] for each in kept["index"]] == ["a", "c"] and kept["exclude-newer"]


def test_go_keeps_private_modules_private():
    files = {"~/.config/go/env": f"GOPRIVATE=example.com/*\nGOPROXY=off\nCC=/{SECRET}\n"}
    env = planned(files, {"GOPROXY": f"{URL}|direct", "GOFLAGS": "-mod=vendor -toolexec=x"}).env
    kept = {"GOPRIVATE": "example.com/*", "GOPROXY": f"{URL},direct", "GOFLAGS": "-mod=vendor"}
    assert kept.items() <= env.items() and "CC" not in env


def test_the_profiles_variable_wins_in_either_case():
    env = planned({}, {"npm_config_registry": URL}, env_set=(("NPM_CONFIG_REGISTRY", "own"),)).env
    assert env["NPM_CONFIG_REGISTRY"] == "own" and "npm_config_registry" not in env


def test_a_jail_on_an_image_gets_nothing():
    host = host_with({"~/.npmrc": f"registry={URL}"}, {"GOPROXY": URL})
    for image in ("debian", None):
        draft = JailDraft(Request(Profile(image=image), WS), host, WS)
        (planner := PackagePlanner(draft)).add_grants()
        planner.add_files()
        assert bool(draft.files) == bool(draft.variables) == (image is None)


def test_a_new_variable_makes_the_plan_stale():
    made = planned({})
    assert made.host.unchanged()
    made.host.machine.variables["PIP_REQUIRE_HASHES"] = "1"
    assert not made.host.unchanged()


def test_a_user_without_settings_loads_no_parser():
    code = f"""import sys; sys.path += {sys.path!r}
from fake_host import DEBIAN, DIRECTORY, FakeHost
from jail import Profile
from jail.plan.phases import plan
from jail.policy.options import Request
plan(Request(Profile(settings=("packages",)), "/w"), FakeHost(DEBIAN | {{"/w": DIRECTORY}}))
print(*sys.modules)"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    own = {name.rpartition(".")[2] for name in loaded if ".packages.plan." in name}
    assert own == {"planning", "tools"}
