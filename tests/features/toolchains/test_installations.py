"""How installers and version managers lay programs out, and what a jail gets of each layout."""

import stat
import tomllib

import pytest
from fake_host import DEBIAN, DIRECTORY, FakeHost, Special, link

from jail.plan.host import walk
from jail.plan.phases import plan
from jail.plan.rules import decide
from jail.policy.options import Request
from jail.policy.profile import Profile
from jail.protocol.spec import StepKind

pytestmark = pytest.mark.no_jail

HOME = "/home/alice"
WS = f"{HOME}/src/app"
ELF = Special(stat.S_IFREG | 0o755, "\x7fELF")
CODE, SECRET = "code", "secret"


def script(interpreter="/bin/sh"):
    return Special(stat.S_IFREG | 0o755, f"#!{at(interpreter)}\n")


def at(path):
    return path.replace("~", HOME)


def to(path):
    return link(at(path))


def planned(path, files, variables=None, **settings):
    files = {**DEBIAN, WS: DIRECTORY, "/usr/bin/tool": ELF} | {at(p): f for p, f in files.items()}
    host = FakeHost(files, {"PATH": at(f"{path}:/usr/bin"), **(variables or {})})
    profile = Profile(workspace_mode="write", allow_exec=None, toolchains=True, **settings)
    return plan(Request(profile, WS), host)


def reached(made, path):
    """The host's file that `path` leads to in the jail, if any."""
    links = {s.target: s.source for s in made.spec.steps if s.kind == StepKind.LINK}
    files = made.host.machine.files

    def on_host(name):
        rule = decide(made.rules, name)
        return files.get(name) if rule and rule.from_host else None

    def mode(name):
        return (on_host(name) or (link("") if name in links else DIRECTORY)).mode

    end = walk(path, mode, lambda name: links.get(name) or files[name].content.decode()).path
    return end if on_host(end) else None


PIPX, UV = "~/.local/share/pipx/venvs/t", "~/.local/share/uv"
BREW, SDK = "/home/linuxbrew/.linuxbrew", "~/.sdkman/candidates/maven"
# fmt: off
LAYOUTS = {
    "pipx": ("~/.local/bin", {
        "~/.local/bin/tool": to(f"{PIPX}/bin/tool"),
        f"{PIPX}/bin/tool": script(f"{PIPX}/bin/python"),
        f"{PIPX}/pyvenv.cfg": CODE, f"{PIPX}/lib/t.py": CODE, f"{PIPX}/pip.conf": SECRET,
        "~/.local/share/other/token": SECRET}),
    "uv tool": ("~/.local/bin", {
        "~/.local/bin/tool": to(f"{UV}/tools/t/bin/tool"), f"{UV}/tools/t/bin/tool": script(),
        f"{UV}/tools/t/pyvenv.cfg": CODE, f"{UV}/tools/t/uv-receipt.toml": SECRET,
        f"{UV}/tools/t/bin/python": to(f"{UV}/python/3/bin/python3.13"),
        f"{UV}/python/3/bin/python3.13": ELF, f"{UV}/python/3/lib/python3.13/os.py": CODE}),
    "pip --user": ("~/.local/bin", {
        "~/.local/bin/tool": script("/usr/bin/python3"), "~/.local/bin/.env": SECRET,
        "~/.local/lib/python3.11/site-packages/t.py": CODE, "~/.local/lib/other/x": SECRET}),
    "npm -g": ("~/.npm-global/bin", {
        "~/.npm-global/bin/tool": link("../lib/node_modules/t/cli.js"),
        "~/.npm-global/lib/node_modules/t/cli.js": script(),
        "~/.npm-global/lib/node_modules/dep/a.js": CODE, "~/.npm-global/etc/npmrc": SECRET}),
    "nvm": ("~/.nvm/versions/node/v22/bin", {
        "~/.nvm/versions/node/v22/bin/tool": ELF, "~/.nvm/versions/node/v22/include/v8.h": CODE,
        "~/.nvm/versions/node/v22/etc/npmrc": SECRET}),
    "mise": ("~/.local/share/mise/shims", {
        "~/.local/share/mise/shims/tool": to("~/.local/bin/mise"), "~/.local/bin/mise": ELF,
        "~/.local/share/mise/installs/t/1/x": CODE, "~/.config/mise/age.txt": SECRET}),
    "asdf": ("~/.asdf/shims", {
        "~/.asdf/shims/tool": script(), "~/.asdf/installs/t/1/x": CODE, "~/.tool-versions": CODE,
        "~/.asdf/plugins/t/bin/exec-env": CODE, "~/.asdfrc": SECRET}),
    "pyenv": ("~/.pyenv/shims", {
        "~/.pyenv/shims/tool": script(), "~/.pyenv/version": CODE, "~/src/.python-version": CODE,
        "~/.pyenv/versions/3/lib/os.py": CODE, "~/src/other/x": SECRET}),
    "rbenv": ("~/.rbenv/shims", {
        "~/.rbenv/shims/tool": script(), "~/.rbenv/libexec/rbenv": CODE, "~/.rbenv/vars": SECRET}),
    "rustup": ("~/.cargo/bin", {
        "~/.cargo/bin/tool": link("cargo"), "~/.cargo/bin/cargo": ELF,
        "~/.rustup/toolchains/stable/x": CODE, "~/.cargo/config.toml": SECRET}),
    "volta": ("~/.volta/bin", {
        "~/.volta/bin/tool": link("volta-shim"), "~/.volta/bin/volta-shim": ELF,
        "~/.volta/tools/user/platform.json": CODE, "~/.volta/hooks.json": SECRET}),
    "sdkman": (f"{SDK}/current/bin", {
        f"{SDK}/current": link("3"), f"{SDK}/3/bin/tool": script(), f"{SDK}/3/bin/m2.conf": CODE,
        f"{SDK}/3/boot/a.jar": CODE, f"{SDK}/3/conf/settings.xml": SECRET}),
    "conda": ("~/conda/bin", {
        "~/conda/bin/tool": ELF, "~/conda/conda-meta/state": SECRET, "~/conda/.condarc": SECRET,
        "~/conda/lib/libz.so": CODE, "~/conda/share/t/data": CODE}),
    "Homebrew": (f"{BREW}/bin", {
        f"{BREW}/bin/tool": link("../Cellar/t/1/bin/tool"), f"{BREW}/Cellar/t/1/bin/tool": ELF,
        f"{BREW}/Cellar/z/1/lib/libz.so": CODE, f"{BREW}/etc/my.cnf": SECRET}),
    "Nix": ("~/.nix-profile/bin", {
        "~/.nix-profile": link("/nix/var/nix/profiles/p"), "/nix/var/nix/db/x": SECRET,
        "/nix/var/nix/profiles/p": link("/nix/store/a-env"), "/nix/store/b/bin/tool": ELF,
        "/nix/store/a-env/bin/tool": link("/nix/store/b/bin/tool")}),
    "go/bin": ("~/go/bin", {"~/go/bin/tool": ELF, "~/go/src/private/x.go": SECRET}),
    "/opt": ("/usr/local/bin", {
        "/usr/local/bin/tool": link("/opt/t/tool"), "/opt/t/tool": ELF, "/opt/t/libt.so.1": CODE,
        "/opt/t/lib/std": CODE, "/opt/t/config.yml": SECRET}),
    "an archive": ("~/t/bin", {
        "~/t/bin/tool": ELF, "~/t/share/tool-3/data": CODE, "~/t/share/taxes.pdf": SECRET}),
    "home itself": ("~", {"~/tool": script(), "~/notes": SECRET, "~/lib/x": SECRET}),
}
# fmt: on


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_same_program_and_its_code_but_no_settings(layout):
    path, files = LAYOUTS[layout]
    made = planned(path, files)
    assert made.env["PATH"].startswith(at(path) + ":") and made.warnings == ()
    assert reached(made, at(f"{path}/tool")) == made.host.resolve(at(f"{path}/tool")).path
    wanted = {at(name) for name, file in files.items() if file == CODE}
    plain = {at(name) for name, file in files.items() if file in (CODE, SECRET)}
    assert {name for name in plain if reached(made, name)} == wanted


def test_an_executable_file_that_is_no_program_is_not_granted():
    made = planned("~/bin", {"~/bin/tool": ELF, "~/bin/key": Special(ELF.mode, "secret")})
    assert reached(made, at("~/bin/tool")) and not reached(made, at("~/bin/key"))


def test_what_a_jail_could_write_earns_no_grant():
    files = {
        "~/bin/linked": link(f"{WS}/planted"),
        f"{WS}/planted": to("~/private/bin/x"),
        "~/bin/scripted": link(f"{WS}/script"),
        f"{WS}/script": script("~/private/bin/x"),
        f"{WS}/bin/tool": to("~/private/bin/x"),
        "~/private/bin/x": ELF,
    }
    assert not reached(planned(f"{WS}/bin:~/bin", files), at("~/private/bin/x"))


@pytest.mark.parametrize(
    ("path", "files", "hide"),
    [
        ("~/bin", {"~/bin/tool": ELF}, ("~/bin",)),
        ("~/bin", {"~/bin/tool": to("~/.docker/tool"), "~/.docker/tool": ELF}, ()),
        ("node_modules/.bin", {f"{WS}/node_modules/.bin/tool": ELF}, ()),
    ],
)
def test_another_program_of_the_same_name_is_announced(path, files, hide):
    (warning,) = planned(path, files, hide=hide).warnings
    assert warning.startswith("tool is /usr/bin/tool in the jail, not /home/alice/")


def test_mise_gets_its_versions_and_nothing_else():
    path, files = LAYOUTS["mise"]
    files = files | {
        "~/.config/mise/config.toml": '[env]\nKEY = "canary"\n[tools]\nnode = "20"\ngo = "1"',
        "~/src/mise.toml": '[tools]\nnode = { version = "22", token = "canary" }',
    }
    made = planned(path, files, {"MISE_T_VERSION": "1", "MISE_GITHUB_TOKEN": "canary"})
    texts = {step.target: step.source for step in made.spec.steps}
    own = tomllib.loads(texts[made.env["MISE_GLOBAL_CONFIG_FILE"]])
    assert own == {"tools": {"node": ["20"], "go": ["1"]}}
    assert tomllib.loads(texts[at("~/src/mise.toml")]) == {"tools": {"node": ["22"]}}
    assert made.env["MISE_T_VERSION"] == "1" and "canary" not in repr((made.env, made.spec))


@pytest.mark.parametrize(
    ("store", "used"), [("~/.local/share/pnpm/store", True), ("~", False), ("~/.ssh", False)]
)
def test_pnpm_s_record_chooses_only_a_usual_store(store, used):
    record = {f"{WS}/node_modules/.modules.yaml": f"storeDir: {at(store)}/v10\n"}
    made = planned("/bin", record | {f"{store}/v10/x": SECRET})
    assert ("npm_config_store_dir" in made.env) == used
    assert not reached(made, at(f"{store}/v10/x"))
