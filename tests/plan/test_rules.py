import os
import struct
import subprocess

import pytest
from hypothesis import given, strategies as st

from jail import diagnosis
from jail.capture import Capture
from jail.owner import plans
from jail.plan import elf, layout
from jail.plan.host import Host
from jail.plan.rules import Access, Rank, Rule, decide, settle, within
from jail.policy import options
from jail.protocol.spec import Allow, StepKind

pytestmark = pytest.mark.no_jail

RANKS = {Access.WRITE: Rank.WRITE, Access.READ: Rank.READ, Access.HIDE: Rank.HIDE}
paths = st.lists(st.sampled_from(["a", "b", "a-b"]), min_size=1, max_size=4).map(
    lambda names: "/" + "/".join(names)
)
rule_lists = st.lists(
    st.builds(lambda p, a: Rule(p, a, "", RANKS[a], origin=p), paths, st.sampled_from(list(RANKS)))
)


@given(rule_lists, paths, st.randoms())
def test_the_deepest_rule_wins_in_any_order(rules, path, chance):
    matching = [rule for rule in rules if within(path, rule.path)]
    winner = max(matching, key=lambda rule: (len(rule.path), rule.rank), default=None)
    found = decide(settle(chance.sample(rules, len(rules))), path)
    assert (found and found.access) == (winner and winner.access)


@given(rule_lists, paths)
def test_the_mounts_give_what_the_rules_say_and_make_nothing_on_the_host(rules, path):
    settled, top = settle(rules), {}

    def mount_over(path):
        return top.get(max((p for p in top if within(path, p)), key=len, default=None))

    for step in layout.steps(settled, {}, set(), True):
        if step.kind in ("dir", "file"):
            assert not (below := mount_over(step.target)) or below.kind != "bind"
        else:
            top = {p: s for p, s in top.items() if not within(p, step.target)} | {step.target: step}
    rule, step = decide(settled, path), mount_over(path)
    got = Access.HIDE
    if step and step.kind == StepKind.BIND:
        got = Access.WRITE if Allow.WRITE in step.flags else Access.READ
    assert got == (rule.access if rule else "hide")


@given(st.lists(st.binary(max_size=30)), st.integers(1, 60))
def test_a_capture_keeps_the_start_and_the_end(chunks, cap):
    capture, whole = Capture(cap), b"".join(chunks)
    for chunk in chunks:
        capture.add(chunk)
    kept = whole[: cap - cap // 2] + whole[len(whole) - cap // 2 :]
    assert capture.truncated == (len(whole) > cap)
    assert capture.value() == (kept if capture.truncated else whole)


@given(st.lists(st.sampled_from(["d", "up", "abs", "..", ".", ""]), max_size=6))
def test_resolving_agrees_with_realpath(ws, names):
    if not (ws / "d").exists():
        (ws / "d").mkdir()
        (ws / "d/up").symlink_to("..")
        (ws / "abs").symlink_to(ws / "d")
    path = "/".join([str(ws), *names])
    found = Host().resolve(path)
    assert bool(found.mode) == os.path.exists(path)
    assert not found.mode or found.path == os.path.realpath(path)
    host = Host()  # One that knows each directory on the way takes a short cut.
    steps = [host.resolve("/".join([str(ws), *names[:end]])) for end in range(len(names) + 1)]
    assert steps[-1] == found


@given(st.lists(st.tuples(st.integers(6, 900), st.integers(0, 2**64 - 1)), max_size=8))
def test_a_corrupt_program_header_is_survived(ws, damage):
    with open("/usr/bin/true", "rb") as original:
        data = bytearray(original.read())
    for offset, value in damage:
        struct.pack_into("<Q", data, offset, value)
    (ws / "program").write_bytes(data)
    loader = elf.needs(Host(), str(ws / "program")).loader
    assert (loader is None or loader.startswith("/")) and (damage or "ld-" in loader)


@pytest.mark.parametrize(
    ("path", "content", "fix"),
    [
        ("proc/sys/user/max_user_namespaces", "0", "sysctl -w user.max_user_namespaces"),
        ("proc/sys/kernel/apparmor_restrict_unprivileged_userns", "1", "`jail doctor` prints"),
        (".dockerenv", "", "seccomp=unconfined"),
        ("proc/self/cgroup", "0::/system.slice/agent.service", "DynamicUser"),
    ],
)
def test_each_known_obstacle_has_its_fix(tmp_path, path, content, fix):
    assert diagnosis.causes(str(tmp_path)) == []
    (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / path).write_text(content)
    (cause,) = diagnosis.causes(str(tmp_path))
    assert fix in cause


globs = st.lists(st.sampled_from(["a", "b*", "?", "*", "**", "[!a]"]), min_size=1, max_size=3)
lines = st.tuples(st.sampled_from(["", "", "!"]), globs, st.sampled_from(["", "", "/"]))


@given(st.lists(lines.map(lambda parts: parts[0] + "/".join(parts[1]) + parts[2]), max_size=3))
def test_patterns_hide_the_files_that_git_would_ignore(ws, tmp_path, patterns):
    patterns = [pattern for pattern in patterns if set(pattern) & set("!*?[")]
    files = ["c", "a/a/a", "a/a/bb", "a/b", "b/a", "b/b/c/a", "bb/c"]
    git = ["git", f"--git-dir={tmp_path}/git", "--work-tree=."]
    if not (ws / "c").exists():
        subprocess.run([*git, "init", "-q"], check=True)
        for name in files:
            (ws / name).parent.mkdir(parents=True, exist_ok=True)
            (ws / name).touch()
    listing = [*git, "ls-files", "--others", *(f"--exclude={pattern}" for pattern in patterns)]
    kept = subprocess.check_output(listing, text=True).split()
    rules = plans.current(options.request("reader", ws, {"hide": patterns})).rules
    assert {n for n in files if decide(rules, f"{ws}/{n}").visible} == set(kept) & set(files)
