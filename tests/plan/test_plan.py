"""plan(), on hosts that exist only as tables."""

import marshal
import os
import subprocess

import fake_host
import pytest
from fake_host import BARRED_DIRECTORY, DEBIAN, DEVICE, DIRECTORY, PROGRAM, SOCKET, FakeHost, link

from jail import Profile, ProfileError, SetupError
from jail.features.covers.messages import Cover
from jail.features.covers.plan import planning as covers
from jail.linux.landlock_rights import Right
from jail.plan.machine import Machine
from jail.plan.phases import plan
from jail.plan.rules import Access, decide
from jail.policy.options import Request
from jail.protocol.spec import Allow, Spec, Step, StepKind

pytestmark = pytest.mark.no_jail

HOME = "/home/alice"
WS = f"{HOME}/project"
REPOSITORY = {
    f"{WS}/.git/HEAD": "ref: refs/heads/main\n",
    f"{WS}/.git/config": "",
    f"{WS}/.git/hooks": DIRECTORY,
    f"{WS}/.git/objects": DIRECTORY,
}


def planned(files=None, variables=None, *, base=DEBIAN, workspace=WS, **settings):
    host = FakeHost({**base, WS: DIRECTORY, **(files or {})}, variables)
    profile = Profile(**{"workspace_mode": "write", "allow_exec": None, **settings})
    return plan(Request(profile, workspace), host)


def step_at(made, path):
    return [step for step in made.spec.steps if step.target == path][-1]


def pager_in(file):
    return {**REPOSITORY, file: fake_host.git_config({"core.pager": "ci/x"}), f"{WS}/ci/x": ""}


@pytest.mark.parametrize(
    ("files", "settings", "path", "access"),
    [
        ({}, {}, f"{WS}/new", Access.WRITE),
        ({}, {"workspace_mode": "read"}, f"{WS}/new", Access.READ),
        ({}, {"workspace_mode": "stage"}, f"{WS}/new", Access.WRITE),
        ({}, {"workspace_mode": "none"}, f"{WS}/new", None),
        ({}, {}, "/usr/bin/sh", Access.READ),
        ({}, {}, "/tmp/new", Access.PRIVATE),
        ({f"{HOME}/notes": ""}, {}, f"{HOME}/notes", None),
        ({f"{HOME}/notes": ""}, {"read": ("~/notes",)}, f"{HOME}/notes", Access.READ),
        ({"/data": link("mnt/d"), "/mnt/d/a": ""}, {"write": ("/data",)}, "/mnt/d", Access.WRITE),
        ({"/dev/kvm": DEVICE}, {"devices": ("/dev/kvm",)}, "/dev/kvm", Access.DEVICE),
        ({f"{WS}/.env": "KEY=1"}, {}, f"{WS}/.env", Access.BLANK),
        ({f"{WS}/.env": "KEY=1"}, {"read": (".env",)}, f"{WS}/.env", Access.READ),
        ({f"{WS}/.env/pyvenv.cfg": ""}, {}, f"{WS}/.env", Access.WRITE),
        ({f"{HOME}/.config/gh/a": ""}, {"read": ("~/.config",)}, f"{HOME}/.config/gh", Access.HIDE),
        ({f"{WS}/a/k.pem": ""}, {"hide": ("*.pem",)}, f"{WS}/a/k.pem", Access.HIDE),
        ({f"{WS}/a/k.pem": ""}, {"hide": ("*.pem", "!k.pem")}, f"{WS}/a/k.pem", Access.WRITE),
        ({f"{WS}/a": BARRED_DIRECTORY}, {"protect": ("a/b",)}, f"{WS}/a", Access.HIDE),
        ({**REPOSITORY, f"{WS}/ci/x": ""}, {}, f"{WS}/ci", Access.WRITE),
        (pager_in(f"{WS}/.git/config"), {}, f"{WS}/ci/x", Access.READ),
        (pager_in(f"{HOME}/.gitconfig"), {}, f"{WS}/ci/x", Access.READ),
    ],
)
def test_the_rule_for_a_path(files, settings, path, access):
    rule = decide(planned(files, **settings).rules, path)
    assert (rule.access if rule else None) is access


@pytest.mark.parametrize(
    ("files", "settings", "words"),
    [
        ({}, {"workspace": HOME}, "whole home directory"),
        ({}, {"workspace": "/missing"}, "does not exist"),
        ({}, {"read": ("/",)}, "whole filesystem"),
        ({"/run/docker.sock": SOCKET}, {"read": ("/run/docker.sock",)}, "start processes"),
        ({f"{WS}/out": link("/etc")}, {"write": ("out",)}, "jailed code could have made"),
        ({}, {"mount_at": "/usr/src"}, "collides"),
    ],
)
def test_refused_grants(files, settings, words):
    with pytest.raises(ProfileError, match=words):
        planned(files, **settings)


def test_an_unknown_workspace_mode_grants_nothing():
    profile = Profile()
    object.__setattr__(profile, "workspace_mode", "fork")
    with pytest.raises(ProfileError, match="is not a mode"):
        plan(Request(profile, WS), FakeHost({**DEBIAN, WS: DIRECTORY}))


@pytest.mark.parametrize(
    ("base", "path", "bwrap", "holder"),
    [
        (DEBIAN, "/bin", "/usr/bin/bwrap", "/usr/bin/cat"),
        (
            {"/usr/bin/bwrap": PROGRAM, "/bin/busybox": PROGRAM, "/bin/cat": link("busybox")},
            "/usr/bin:/bin",
            "/usr/bin/bwrap",
            "/bin/cat",
        ),
        (
            {
                "/nix/store/a/bin/bwrap": PROGRAM,
                "/nix/store/b/bin/cat": PROGRAM,
                "/run/sw/bwrap": link("/nix/store/a/bin/bwrap"),
                "/run/sw/cat": link("/nix/store/b/bin/cat"),
                "/run/sw/git": link("/nowhere"),
            },
            "/nix/store/b/bin:/run/sw",
            "/nix/store/a/bin/bwrap",
            "/nix/store/b/bin/cat",
        ),
    ],
)
def test_host_programs_are_found_in_each_layout(base, path, bwrap, holder):
    spec = planned(variables={"PATH": path}, base=base).spec
    assert (spec.bwrap[0], spec.holder) == (bwrap, holder)


def test_bubblewrap_is_never_taken_from_the_workspace():
    planted = {f"{WS}/bin/bwrap": PROGRAM}
    assert planned(planted, {"PATH": f"{WS}/bin:/usr/bin"}).spec.bwrap[0] == "/usr/bin/bwrap"
    with pytest.raises(SetupError, match="refusing to run"):
        planned(planted, {"PATH": f"{WS}/bin"})


def test_only_kept_variables_reach_the_command():
    env = planned(variables={"KEPT": "1", "TOKEN": "2"}, env_keep=("KEPT",)).env
    assert env["KEPT"] == "1"
    assert "TOKEN" not in env


def test_under_an_allowlist_only_the_listed_program_may_be_executed():
    made = planned(allow_exec=("cat",))
    executable = [step.target for step in made.spec.steps if Allow.EXECUTE in step.flags]
    assert executable == ["/usr/bin/cat"]
    assert [path for path, rights in made.spec.landlock if Right.EXECUTE in rights] == executable


def test_protected_paths_are_planned_in_place():
    made = planned(pager_in(f"{WS}/.git/config"))
    assert step_at(made, f"{WS}/ci") == Step(StepKind.PIN, f"{WS}/ci")
    assert step_at(made, f"{WS}/ci/x") == Step(StepKind.PROTECT, f"{WS}/ci/x")
    assert made.spec.overlay is None


def test_a_stage_is_an_overlay_step_that_the_binds_take_from():
    made = planned({f"{WS}/a": ""}, workspace_mode="stage", protect=("a",), mount_at="/work")
    assert made.spec.overlay == Step(StepKind.OVERLAY, WS, layers=(WS,))
    assert step_at(made, "/work/a") == Step(StepKind.BIND, "/work/a", f"{WS}/a", Allow.EXECUTE)


def test_the_trust_bundle_is_a_step_with_certificates_only():
    certificate = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
    files = {"/etc/ssl/cert.pem": f"a key\n{certificate}"}
    made = planned(files, allow_hosts=("example.com",))
    step = step_at(made, made.env["SSL_CERT_FILE"])
    assert (step.kind, step.source) == (StepKind.TRUST_BUNDLE, certificate)


def test_a_spec_and_its_covers_survive_marshal():
    made = planned(REPOSITORY, workspace_mode="stage", allow_hosts=("example.com",))
    arrived = Spec.unpacked(made.spec.packed())
    assert repr(arrived) == repr(made.spec)  # A plain string would equal its enum.
    cover = planned(pager_in(f"{WS}/.git/config")).facts[covers.PlannedCovers][f"{WS}/ci/x"]
    assert repr(Cover.unpacked(marshal.loads(marshal.dumps(cover.packed())))) == repr(cover)


def test_a_plan_goes_stale_when_a_secret_appears():
    host = planned().host
    assert host.unchanged()
    host.machine.put(f"{WS}/.env", "KEY=1")
    assert not host.unchanged()


def test_the_fake_answers_every_question_itself():
    questions = {name for name in vars(Machine) if not name.startswith("_")}
    assert questions <= vars(fake_host.FakeMachine).keys()


def test_planning_reaches_the_system_only_through_its_host(monkeypatch):
    def everything():
        settings = {"hide": ("*.pem",), "toolchains": True, "allow_hosts": ("example.com",)}
        return planned(pager_in(f"{WS}/.git/config"), **settings)

    everything()  # Its lazy imports do read files.
    reached = []

    def spy(real):
        return lambda first, *a, **k: reached.append(first) or real(first, *a, **k)

    with monkeypatch.context() as patch:
        for name in ("stat", "lstat", "open", "access", "scandir", "listdir", "readlink", "mkdir"):
            patch.setattr(os, name, spy(getattr(os, name)))
        patch.setattr(subprocess, "run", spy(subprocess.run))
        everything()
    assert [path for path in reached if not str(path).endswith("/jail/_profiles")] == []
