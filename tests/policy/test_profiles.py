import ast
import contextlib
import dataclasses
import graphlib
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

import jail
from jail import Profile, ProfileError
from jail.owner import plans
from jail.policy import options, profile_files, schema, values
from jail.policy.profile import Credential

pytestmark = pytest.mark.no_jail


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "p.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Profile.load(path)

    return load


def grants(profile):
    return dataclasses.replace(profile, name="", sources=())


@pytest.mark.parametrize("spelling", ["512M", "512MB", "512m", "512MiB", " 512 mb ", "0.5G"])
def test_sizes_as_people_spell_them(load, spelling):
    assert load(f'[limits]\nmemory = "{spelling}"').memory == 512 << 20


def test_a_bom_and_crlf_change_nothing(load):
    clean = 'extends = "dev"\n[env]\nset = { A = "é" }\n'
    assert load(b"\xef\xbb\xbf" + clean.replace("\n", "\r\n").encode()) == load(clean)


def test_extends_adds_lists_and_replaces_values(load):
    child = load('extends = "review"\nexec.allow = ["jq"]\nlimits.cpus = "none"\nenv.set.A = "1"')
    assert child.allow_exec == (*Profile.load("review").allow_exec, "jq")
    assert child.cpus is None and dict(child.env_set).keys() >= {"A", "GIT_PAGER"}
    assert load('extends = "dev"\nexec.allow = ["git"]').allow_exec == ("git",)


def test_a_users_profile_can_extend_the_one_it_shadows(home):
    (home / ".config/jail/profiles").mkdir(parents=True)
    (home / ".config/jail/profiles/dev.toml").write_text('extends = "dev"\nlimits.cpus = 7')
    assert (Profile.load("dev").cpus, Profile.load("dev").workspace_mode) == (7, "write")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[limits", "not valid TOML"),
        ("[limits]\nmemroy = 1", "'limits.memroy'; did you mean 'limits.memory'"),
        ('memory = "1G"', "did you mean 'limits.memory'"),
        ("limits = 1", "must be a table"),
        ("version = 2", "version 2"),
        ("version = true", "version True"),
        ('version = "2"', "version = 1"),
        ('limits.timeout = "1h30"', "1h30m"),
        ('limits.timeout = "30m1h"', "1h30m"),
        ('limits.timeout = "1 month"', "1h30m"),
        ('extends = "p.toml"', "cycle"),
        ('extends = "nosuch"', "nosuch"),
        ('files.read = "x"', "files.read: 'x' is not a list"),
        ('files.read = ["a\\u0000"]', "NUL"),
        ("limits.memory = 512", "outside"),
        ("limits.timeout = inf", "outside"),
        ("limits.processes = 1.5", "whole number"),
        ('syscalls.allow = ["ptrase"]', "did you mean 'ptrace'"),
        ('syscalls.allow = ["clone3"]', "cannot be allowed"),
        pytest.param("#" * (1 << 20) + "\n", "1 MiB", id="huge"),
        pytest.param("a = " + "[" * 50_000, "nested", id="deep"),
        ("version = 1".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_broken_profile_names_the_file_and_the_cause(load, content, words):
    with pytest.raises(ProfileError) as caught:
        load(content)
    assert "p.toml" in str(caught.value) and words in str(caught.value)


def test_every_shipped_profile_survives_being_shown(load):
    for name in profile_files.available():
        shown = schema.to_toml(schema.to_document(Profile.load(name)))
        assert grants(load(shown)) == grants(Profile.load(name))


def test_the_stored_version_1_sample_still_opens():
    profile = Profile.load(Path(__file__).parent.parent / "samples/profile-v1.toml")
    assert (profile.mount_at, profile.timeout, profile.file_size) == ("/workspace", 90, 2 << 30)
    assert profile.reachable == ("example.com", "*.example.com:443", "api.example.com")


@given(text=st.text(st.characters(codec="utf-8", exclude_characters="\0")))
def test_any_string_survives_being_shown(load, text):
    document = {"description": text, "env.set": {"A": text}}
    profile = load(schema.to_toml(document))
    assert (profile.description, profile.env_set) == (text, (("A", text),))


@given(
    key=st.sampled_from(list(schema.KEYS)),
    value=st.recursive(
        st.booleans() | st.integers() | st.floats() | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=4,
    ),
)
def test_a_checker_gives_a_hashable_value_or_a_value_error(key, value):
    with contextlib.suppress(ValueError):
        assert isinstance(hash(schema.KEYS[key].check(value)), int)


@given(st.integers(1, 2**49))
def test_sizes_round_trip(size):
    assert values.size(1)(values.show_size(size)) == size


@pytest.mark.parametrize(
    ("spelling", "seconds"),
    [("1h30m", 5400), ("10 minutes", 600), ("2hr", 7200), ("1 Day 2 secs", 86402), ("90", 90)],
)
def test_durations_as_people_spell_them(load, spelling, seconds):
    assert load(f'limits.timeout = "{spelling}"').timeout == seconds


def test_a_quoted_version_and_a_listed_any_are_understood(load):
    assert load('version = "1"\nexec.allow = ["any"]').allow_exec is None


@pytest.mark.parametrize(
    ("table", "field", "spelling"),
    [
        ('exec.allow = ["true", "any"]', "allow_exec", 'write exec.allow = "any"'),
        ('network.allow = ["any"]', "allow_hosts", 'write "*"'),
        ('network.deny = ["any"]', "deny_hosts", 'write "*"'),
    ],
)
def test_any_as_a_name_still_loads_and_is_told_the_right_spelling(load, table, field, spelling):
    profile = load(table)
    assert getattr(profile, field)[-1] == "any"
    plan = plans.current(options.request(profile, None, {"allow_exec": ["true"]}))
    assert any(spelling in warning for warning in plan.warnings)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("workspace_mode", "staged"),
        ("workspace_mode", None),
        ("hide", "secrets"),
        ("hide", None),
        ("read", ("a\0",)),
        ("require", ("cgroups",)),
        ("allow_exec", "git"),
        ("spawn", "no"),
        ("toolchains", None),
        ("memory", 0),
        ("timeout", -1),
        ("cpus", float("nan")),
        ("processes", True),
        ("mount_at", "relative"),
        ("allow_syscalls", ("clone3",)),
        ("deny_syscalls", ("ptrase",)),
        ("deny_hosts", ("https://example.com",)),
        ("ports", (0,)),
        ("env_set", ("AB",)),
        ("env_set", (("A", 1),)),
        ("credentials", (Credential("TOKEN", ("*",)),)),
        ("credentials", (Credential("TOKEN", "example.com"),)),
        ("sources", "file.toml"),
    ],
)
def test_a_profile_cannot_be_made_invalid(field, value):
    with pytest.raises(ProfileError, match=field):
        Profile(**{field: value})
    with pytest.raises(ProfileError, match=field):
        dataclasses.replace(Profile.load("dev"), **{field: value})


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(Profile)])
def test_every_field_is_checked(field):
    with pytest.raises(ProfileError, match=field):
        Profile(**{field: object()})


def test_a_profile_takes_what_a_file_does_and_stays_hashable():
    loose = Profile(read=[Path("a")], memory="1G", env_set={"A": "1"}, timeout=None)
    strict = Profile(read=("a",), memory=1 << 30, env_set=(("A", "1"),), timeout=None)
    assert {loose} == {strict}
    sample = Profile.load(Path(__file__).parent.parent / "samples/profile-v1.toml")
    assert dataclasses.replace(sample) == sample


def test_lists_may_add_up_to_more_than_one_file_holds():
    assert len(Profile(hide=tuple(map(str, range(5000)))).hide) == 5000


async def never_awaited(*_):
    return False


@pytest.mark.parametrize(
    ("keyword", "value", "words"),
    [
        ("stage", "0123456789ab", "resume"),
        ("stage", "false", "True or False"),
        ("ask", "no", "not a function"),
        ("ask", never_awaited, "async"),
        ("on_alert", 3, "not a function"),
        ("on_alert", never_awaited, "async"),
        ("hide", {"*.pem", "!a.pem"}, "order"),
    ],
)
def test_a_keyword_of_the_wrong_type_is_refused(keyword, value, words):
    with pytest.raises(ProfileError, match=f"{keyword}: .*{words}"):
        jail.run(["true"], "dev", **{keyword: value})


def test_the_policy_modules_import_in_one_direction():
    """Imports inside functions count too."""
    imports = {}
    for path in Path(schema.__file__).parent.glob("*.py"):
        nodes = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)]
        names = {
            name for n in nodes for a in n.names for name in (n.module, f"{n.module}.{a.name}")
        }
        imports[f"jail.policy.{path.stem}"] = names
    assert "jail.policy.profile" in graphlib.TopologicalSorter(imports).static_order()
