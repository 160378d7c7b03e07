"""The matcher of requests and the name server read hostile bytes."""

import contextlib
import posixpath
import re
from urllib.parse import unquote

import dns.message
import dns.rcode
import pytest
from hypothesis import given, settings, strategies as st

import jail
from jail.features.loopback.owner import messages
from jail.features.network.request_rules import Table, readings

PIECES = "/ / / open open shut a . .. %2e %2E %2f %5c %25 %252e %73hut SHUT \\ ; %00 %20 %3f %ff"
PATHS = st.lists(st.sampled_from(PIECES.split()), max_size=8).map(lambda p: "/open/" + "".join(p))
# What servers do to a path, in any order.
STEPS = [
    unquote,
    posixpath.normpath,
    lambda path: path.replace("\\", "/"),
    lambda path: re.sub(r";[^/]*", "", path),
    lambda path: re.sub(r"/+", "/", path),
    lambda path: re.split(r"[\0?]", path)[0],
]


@settings(max_examples=3000)
@given(PATHS, st.lists(st.sampled_from(STEPS), max_size=5))
def test_what_passes_is_allowed_however_a_server_reads_it(path, steps):
    table = Table("rules", ["GET /open/**"], deny=["GET /open/shut/**"])
    if table.decide(*readings("GET", path, [])).outcome == "allow":
        for step in steps:
            path = step(path)
        names = path.lower().split("/")
        assert names[1] == "open" and names[2:3] != ["shut"]


@given(
    st.text(max_size=40),
    st.text(max_size=80),
    st.lists(st.tuples(st.text(), st.text()), max_size=3),
)
def test_any_request_gets_a_ruling_and_none_passes_an_empty_table(method, target, headers):
    with contextlib.suppress(ValueError):
        assert Table("rules").decide(*readings(method, target, headers)).outcome == "deny"


@pytest.mark.parametrize(
    ("rule", "passing", "failing"),
    [
        ("GET /**", ["GET /", "HEAD /a/b", "GET /a/../b"], ["POST /"]),
        ("* /a/*", ["PUT /a/b"], ["GET /a/", "GET /a", "GET /a/b/c", "GET /A/b", "GET /a/b%2fc"]),
        ("GET /a/**/z", ["GET /a/z", "GET /a/b/c/z"], ["GET /a/z/b", "GET /az"]),
        ("GET /[a]/*.tgz", ["GET /[a]/b.tgz", "GET /%5Ba%5D/b.tgz?x"], ["GET /a/b.tgz"]),
    ],
)
def test_patterns(rule, passing, failing):
    table = Table("rules", [rule])
    passed = [
        r for r in passing + failing if table.decide(*readings(*r.split(), [])).outcome == "allow"
    ]
    assert passed == passing


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('allow = ["GET /"]', "needs `hosts`"),
        ('hosts = ["example.com"]', "needs `hosts`"),
        ('hosts = ["example.com"]\nalow = []', "did you mean 'allow'"),
        *(
            (f'hosts = ["example.com"]\nallow = ["{rule}"]', cause)
            for rule, cause in [
                ("/a", "a method and a path"),
                ("GET /a?b", "no query"),
                ("GET /a/../b", "plain path"),
                ("GET /a**", "stand alone"),
            ]
        ),
    ],
)
def test_a_bad_table_names_its_cause(profile, body, cause):
    with pytest.raises(jail.ProfileError, match=cause):
        jail.Profile.load(profile(f"[[network.requests]]\n{body}"))


QUERY = dns.message.make_query("site.test", "A", use_edns=0).to_wire()


@settings(max_examples=2000)
@given(
    st.dictionaries(st.integers(0, len(QUERY) - 1), st.integers(0, 255), max_size=4),
    st.integers(0, 60),
    st.binary(max_size=20),
)
def test_a_damaged_query_gets_a_sound_answer_or_none(changes, length, tail):
    wire, asked = bytes(changes.get(at, byte) for at, byte in enumerate(QUERY))[:length] + tail, []
    if answer := messages.answer(wire, lambda name: asked.append(name) or "198.18.1.0"):
        assert answer[:2] == wire[:2] and answer[2] & 0x80 and len(answer) <= 512
    assert all(re.fullmatch(r"[a-z0-9_.-]+", name) for name in asked)


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("SITE.test", "A", ["198.18.1.0"]),
        ("site.test", "AAAA", []),
        ("site.test", "TXT", []),
        ("a.localhost", "AAAA", ["::1"]),
        ("other.test", "A", None),
        ("1.0.0.127.in-addr.arpa", "PTR", None),
    ],
)
def test_answers(name, kind, expected):
    wire = messages.answer(
        dns.message.make_query(name, kind).to_wire(), {"site.test": "198.18.1.0"}.get
    )
    answer = dns.message.from_wire(wire)
    found = [str(record) for records in answer.answer for record in records]
    assert (None if answer.rcode() == dns.rcode.NXDOMAIN else found) == expected
