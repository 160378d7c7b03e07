"""How installers and version managers lay programs out, and what a jail gets of each layout."""

import stat
import tomllib

import pytest
from fake_host import ALICE, DEBIAN, DIRECTORY, ROOT, FakeHost, Special, link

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


def planned(path, files, variables=None, account=ALICE, **settings):
    files = {**DEBIAN, WS: DIRECTORY, "/usr/bin/tool": ELF} | {at(p): f for p, f in files.items()}
    variables = {"PATH": at(f"{path}:/usr/bin"), "HOME": HOME, **(variables or {})}
    host = FakeHost(files, variables, account=account)  # The account owns every file.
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
        "~/.nvm/versions/node/v22/bin/tool": ELF,
        "~/.nvm/versions/node/v22/include/node/node.h": CODE,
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
        "~/.rbenv/shims/tool": script(), "~/.rbenv/libexec/rbenv": CODE, "~/.rbenv/vars": SECRET,
        "~/.rbenv/versions": DIRECTORY}),
    "rustup": ("~/.cargo/bin", {
        "~/.cargo/bin/tool": link("cargo"), "~/.cargo/bin/cargo": ELF,
        "~/.rustup/toolchains/stable/x": CODE, "~/.cargo/config.toml": SECRET}),
    "volta": ("~/.volta/bin", {
        "~/.volta/bin/tool": link("volta-shim"), "~/.volta/bin/volta-shim": ELF,
        "~/.volta/tools/user/platform.json": CODE, "~/.volta/hooks.json": SECRET}),
    "sdkman": (f"{SDK}/current/bin", {
        f"{SDK}/current": link("3"), f"{SDK}/3/bin/tool": script(), f"{SDK}/3/bin/m2.conf": CODE,
        f"{SDK}/3/boot/a.jar": CODE, f"{SDK}/3/conf/settings.xml": SECRET}),
    "sdkman, any kind": ("~/.sdkman/candidates/t/3/bin", {
        "~/.sdkman/candidates/t/3/bin/tool": script(), "~/.sdkman/candidates/t/3/lib/t.jar": CODE,
        "~/.sdkman/bin/sdkman-init.sh": SECRET}),
    "conda": ("~/conda/bin", {
        "~/conda/bin/tool": ELF, "~/conda/conda-meta/history": SECRET, "~/conda/.condarc": SECRET,
        "~/conda/lib/libz.so": CODE, "~/conda/share/t/data": CODE}),
    "Homebrew": (f"{BREW}/bin", {
        f"{BREW}/bin/tool": link("../Cellar/t/1/bin/tool"), f"{BREW}/Cellar/t/1/bin/tool": ELF,
        f"{BREW}/Cellar/z/1/lib/libz.so": CODE, f"{BREW}/etc/my.cnf": SECRET,
        f"{BREW}/Cellar/t/1/INSTALL_RECEIPT.json": CODE}),
    "Nix": ("~/.nix-profile/bin", {
        "~/.nix-profile": link("/nix/var/nix/profiles/p"), "/nix/var/nix/db/x": SECRET,
        "/nix/var/nix/profiles/p": link("/nix/store/a-env"), "/nix/store/b/bin/tool": ELF,
        "/nix/store/a-env/bin/tool": link("/nix/store/b/bin/tool")}),
    "go/bin": ("~/go/bin", {"~/go/bin/tool": ELF, "~/go/src/private/x.go": SECRET}),
    "/opt": ("/usr/local/bin", {
        "/usr/local/bin/tool": link("/opt/t/tool"), "/opt/t/tool": ELF, "/opt/t/libt.so.1": CODE,
        "/opt/t/lib/std": CODE, "/opt/t/config.yml": SECRET}),
    "an archive": ("~/t/bin", {
        "~/t/bin/tool": ELF, "~/t/share/cmake-3/Modules/CMake.cmake": CODE, "~/t/etc/x": SECRET}),
    "a project": ("~/.local/bin", {
        "~/.local/bin/tool": to("~/app/bin/tool"), "~/app/bin/tool": script(),
        **dict.fromkeys(("~/app/lib/a.rb", "~/app/include/a.h", "~/app/release/key"), SECRET),
        **dict.fromkeys(("~/app/share/tool/x", "~/app/VERSION", "~/app/package.json"), SECRET)}),
    "the top of a project": ("~/app", {"~/app/tool": script(), "~/app/lib/x": SECRET}),
    "a project's shims": ("~/app/shims", {"~/app/shims/tool": script(), "~/app/lib/x": SECRET}),
    "a project that is also a venv": ("~/app/bin", {
        "~/app/bin/tool": script(), "~/app/pyvenv.cfg": SECRET, "~/app/.git/HEAD": SECRET,
        "~/app/lib/x": SECRET}),
    "home itself": ("~", {"~/tool": script(), "~/notes": SECRET, "~/lib/x": SECRET}),
}
# fmt: on


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_same_program_and_its_code_but_no_settings(layout):
    path, files = LAYOUTS[layout]
    made = planned(path, files, account=ROOT if layout == "/opt" else ALICE)
    of_the_host = [e for e in made.env["PATH"].split(":") if not e.startswith("/home/jail/")]
    assert of_the_host[0] == at(path) and made.warnings == ()
    assert reached(made, at(f"{path}/tool")) == made.host.resolve(at(f"{path}/tool")).path
    wanted = {at(name) for name, file in files.items() if file == CODE}
    plain = {at(name) for name, file in files.items() if file in (CODE, SECRET)}
    assert {name for name in plain if reached(made, name)} == wanted


def test_a_user_s_own_tree_in_opt_is_no_installation():
    made = planned(*LAYOUTS["/opt"])
    assert reached(made, "/usr/local/bin/tool") and not reached(made, "/opt/t/lib/std")


def test_a_private_file_in_an_installation_is_hidden():
    path, files = LAYOUTS["conda"]
    made = planned(path, files | {"~/conda/lib/.env": Special(0o100600)})
    assert reached(made, at("~/conda/lib/libz.so")) and not reached(made, at("~/conda/lib/.env"))


def python_at(prefix, venv=f"{WS}/api/.venv"):
    return {
        f"{prefix}/bin/python3.13": ELF,
        f"{prefix}/bin/python3": link("python3.13"),
        f"{prefix}/lib/python3.13/os.py": CODE,
        f"{prefix}/lib/python3.13/site-packages/private.py": SECRET,
        f"{venv}/pyvenv.cfg": f"home = {at(prefix)}/bin\r\n",
        f"{venv}/bin/python": to(f"{prefix}/bin/python3"),
    }


@pytest.mark.parametrize("is_copy", [False, True])
@pytest.mark.parametrize("prefix", [f"{UV}/python/3", "~/.pyenv/versions/3", "/data/pythons/3"])
def test_a_venv_at_any_depth_gets_a_managed_interpreter_without_its_packages(prefix, is_copy):
    files = python_at(prefix) | ({f"{WS}/api/.venv/bin/python": ELF} if is_copy else {})
    made = planned("/bin", files, {"UV_PYTHON_INSTALL_DIR": "/data/pythons"})
    assert reached(made, at(f"{prefix}/bin/python3")) and made.warnings == ()
    assert reached(made, at(f"{prefix}/lib/python3.13/os.py"))
    assert not reached(made, at(f"{prefix}/lib/python3.13/site-packages/private.py"))


def test_a_venv_s_link_earns_no_other_environment():
    files = python_at(prefix := "~/conda/envs/client")
    made = planned("/bin", files)
    assert not any(reached(made, at(name)) for name in files if name.startswith(prefix))
    assert made.warnings[0].endswith(f"--read {at(prefix)}")
    assert planned(f"{prefix}/bin", files).warnings == ()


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


def test_a_program_that_the_user_hides_gives_way_with_a_warning():
    (warning,) = planned("~/bin", {"~/bin/tool": ELF}, hide=("~/bin",)).warnings
    assert warning.startswith("tool is /usr/bin/tool in the jail, not /home/alice/")


def test_a_program_in_a_secret_location_gets_a_stand_in():
    made = planned("~/bin", {"~/bin/tool": to("~/.docker/tool"), "~/.docker/tool": ELF})
    first = made.env["PATH"].partition(":")[0]
    assert any(step.target == f"{first}/tool" for step in made.spec.steps)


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
