"""The fixes that are offered, for hosts that this one is not."""

import pytest

from jail import diagnosis
from jail.features.limits.server import advice
from jail.tools.doctor import apparmor
from jail.tools.doctor.checks import findings
from jail.tools.doctor.facts import Facts

pytestmark = pytest.mark.no_jail

LIMITS = dict.fromkeys(("memory", "cpus", "processes"), "cgroup2")
SOUND = Facts(
    kernel="7.1.0",
    bwrap="/usr/bin/bwrap",
    bwrap_version="0.12.0",
    bwrap_is_setuid=False,
    user_namespaces=True,
    libseccomp="2.6.0",
    listener=True,
    landlock_abi=9,
    overlay=True,
    gateway=True,
    enforced={"exec": "noexec+landlock+binfmt_misc", **LIMITS},
    failure="",
    causes=[],
    apparmor_fix="load a profile",
    cgroup_fix="delegate",
    no_users=None,
)
SYSTEMD = {"run/systemd/system/x": "", "sys/fs/cgroup/cgroup.controllers": "cpu memory pids"}


def host(top, files):
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(content)
    return str(top)


@pytest.mark.parametrize(
    ("change", "problems"),
    [
        ({}, set()),
        ({"overlay": False}, {"overlayfs"}),
        ({"enforced": {"exec": "noexec", **LIMITS}}, {"binfmt_misc"}),
        ({"enforced": SOUND.enforced | {"cpus": "watchdog"}}, {"cgroups"}),
        ({"kernel": "5.4.0-1", "enforced": {}}, {"kernel", "jail"}),
    ],
)
def test_each_gap_is_found_alone(change, problems):
    assert {found.id for found in findings(SOUND._replace(**change)) if found.fixes} == problems


@pytest.mark.parametrize(
    ("files", "fix"),
    [
        ({"proc/sys/user/max_user_namespaces": "0"}, "user.max_user_namespaces=15000"),
        ({"proc/sys/kernel/unprivileged_userns_clone": "0"}, "unprivileged_userns_clone=1"),
        ({".dockerenv": ""}, "--security-opt"),
        ({"proc/self/cgroup": "0::/system.slice/a.service"}, "DynamicUser"),
    ],
)
def test_a_cause_comes_with_its_fix(tmp_path, files, fix):
    (cause,) = causes = diagnosis.causes(host(tmp_path, files))
    refused = findings(SOUND._replace(enforced={}, user_namespaces=False, causes=causes))
    assert fix in cause and any(found.fixes == (cause,) for found in refused)


@pytest.mark.parametrize(
    ("files", "fix"),
    [
        ({".dockerenv": ""}, "in a container"),
        ({"run/systemd/system/x": ""}, "unified_cgroup_hierarchy"),
        (SYSTEMD | {"sys/fs/cgroup/cgroup.controllers": "cpu"}, "cgroup_enable=memory"),
        (SYSTEMD | {"proc/self/cgroup": "0::/system.slice/a.service"}, "Delegate=yes"),
        (SYSTEMD, "enable-linger 1000"),
        (SYSTEMD | {"run/user/1000/bus": ""}, "Delegate=cpu memory pids"),
    ],
)
def test_the_way_to_cgroups_depends_on_the_host(tmp_path, files, fix):
    assert fix in advice.cgroup_fix(1000, host(tmp_path, files))


@pytest.mark.parametrize(
    ("abis", "gaps", "cost"),
    [
        ([0, 1], {"landlock", "landlock-signals", "landlock-sockets"}, "programs have one wall"),
        ([2], {"landlock-rights", "landlock-signals", "landlock-sockets"}, "truncating"),
        ([3, 4], {"landlock-rights", "landlock-signals", "landlock-sockets"}, "against ioctl"),
        ([5], {"landlock-signals", "landlock-sockets"}, "kill its own"),
        ([6, 7, 8], {"landlock-sockets"}, "Unix socket"),
        ([9, 10], set(), ""),
    ],
)
def test_the_cost_of_each_landlock_abi_is_named(abis, gaps, cost):
    for abi in abis:
        found = [check for check in findings(SOUND._replace(landlock_abi=abi)) if check.fixes]
        assert {check.id for check in found} == gaps
        assert cost in " ".join(check.lost for check in found)


UPSTREAM = {
    "etc/apparmor.d/bwrap-userns-restrict": "# profile old /usr/bin/bwrap {\n"
    "profile bwrap /usr/bin/bwrap flags=(attach_disconnected) {\n}\nprofile unpriv_bwrap {\n}\n"
}
SECOND = {"etc/apparmor.d/bwrap-jail": "profile bwrap-jail /usr/bin/bwrap flags=(unconfined) {}"}


@pytest.mark.parametrize(
    ("files", "step"),
    [
        ({}, "ln -s /usr/share/apparmor/extra-profiles/bwrap-userns-restrict"),
        ({"etc/apparmor.d/bwrap.dpkg-old": "/usr/bin/bwrap {\n}"}, "install apparmor-profiles"),
        ({"usr/bin/flatpak": ""}, "Flatpak"),
        (UPSTREAM, "apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict"),
        ({"etc/apparmor.d/a b": "/{,usr/}bin/bwrap {\n}"}, "-r '/etc/apparmor.d/a b'"),
        (UPSTREAM | SECOND, "apparmor_parser -R /etc/apparmor.d/bwrap-jail"),
        (
            UPSTREAM | {"etc/apparmor.d/disable/bwrap-userns-restrict": ""},
            "rm /etc/apparmor.d/disable/bwrap-userns-restrict",
        ),
    ],
)
def test_the_apparmor_fix_leaves_exactly_one_profile(tmp_path, files, step):
    fix = apparmor.fix("/usr/bin/bwrap", host(tmp_path, files))
    assert step in fix and "unconfined" not in fix
    has_profile = any(name.startswith("etc/") and "dpkg" not in name for name in files)
    assert ("extra-profiles" in fix) != has_profile


def test_a_bubblewrap_that_no_profile_names_is_replaced_by_the_systems(tmp_path):
    fix = apparmor.fix("/opt/conda/bin/bwrap", host(tmp_path, UPSTREAM))
    assert "/usr/bin before /opt/conda/bin" in fix


@pytest.mark.parametrize("works", [True, False])
def test_apparmor_is_left_alone_where_bubblewrap_works(tmp_path, works):
    restricted = {"proc/sys/kernel/apparmor_restrict_unprivileged_userns": "1"}
    causes = diagnosis.causes(host(tmp_path, restricted))
    checks = findings(SOUND._replace(enforced={}, user_namespaces=works, causes=causes))
    assert any(SOUND.apparmor_fix in check.fixes for check in checks) != works
