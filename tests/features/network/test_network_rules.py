"""The decisions and parsers of the proxy. No socket is opened."""

import asyncio
import base64
import contextlib
import ipaddress
import json
import urllib.parse

import pytest
from hypothesis import given, strategies as st

from jail.features.network.owner import sniffing, socks
from jail.features.network.owner.mask import Mask
from jail.features.network.owner.streams import Activity, Stream
from jail.policy.hosts import Destination, Pattern, Rules, normalise
from jail.tools.verify.egress import _hello

pytestmark = pytest.mark.no_jail

names = st.from_regex(r"([a-z][a-z0-9]{0,8}\.){1,3}test", fullmatch=True)


@pytest.mark.parametrize(
    ("spelling", "clean"),
    [
        ("Example.COM.", "example.com"),
        ("bücher.example.com", "xn--bcher-kva.example.com"),
        ("\uff45xample\u3002com", "example.com"),
        *(
            (text, "127.0.0.1")
            for text in ("2130706433", "0x7F.1", "0177.0.0.1.", "[::ffff:7f00:1]")
        ),
        ("[0:0::01]", "::1"),
    ],
)
def test_spellings(spelling, clean):
    assert normalise(spelling) == clean


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a..b",
        "a b",
        "a\0.com",
        "a@b",
        "a.com\nb",
        "1.2.3.256",
        "a.1",
        "fe80::1%lo",
        "a.*.com",
        "*a.com",
        "a:0",
        "a:65536",
        "https://example.com",
        "*.1.2",
    ],
)
def test_nonsense_is_refused(text):
    with pytest.raises(ValueError):
        Pattern.parse(text)


@pytest.mark.parametrize(
    ("allow", "deny", "target", "allowed"),
    [
        ("example.com", "x", "example.com:443", True),
        ("example.com", "x", "example.com:22", False),
        ("example.com:*", "x", "example.com:22", True),
        ("example.com", "x", "a.example.com:443", False),
        ("*.example.com", "x", "a.b.example.com:80", True),
        ("*.example.com", "x", "example.com:80", False),
        ("*.example.com", "x", "badexample.com:80", False),
        ("*.example.com:22", "A.example.com.", "a.example.com:22", False),
        ("*.example.com", "a.example.com:80", "a.example.com:443", True),
    ],
)
def test_rules_by_name(allow, deny, target, allowed):
    assert Rules([allow], [deny]).by_name(Destination.parse(target)).allowed == allowed


CLASSES = {
    "loopback": "127.0.0.1 127.9.9.9 0.0.0.0 ::1 :: ::ffff:127.0.0.1 64:ff9b::7f00:1",
    "private": "10.0.0.1 172.16.0.1 192.168.1.1 100.64.0.1 224.0.0.1 fd12::1 fec0::1 2002:a00:1::",
    "link-local": "169.254.1.1 fe80::1",
    "metadata": "169.254.169.254 168.63.129.16 100.100.100.200 fd00:ec2::254 64:ff9b::a9fe:a9fe",
}


@pytest.mark.parametrize(
    ("kind", "address"), [(k, a) for k, v in CLASSES.items() for a in v.split()]
)
def test_a_special_address_must_be_listed_itself(kind, address):
    name = Destination("example.com", 443)
    assert f"a {kind} address" in Rules(["example.com", "*"], []).by_address(name, address).rule
    assert Rules(["example.com", address], []).by_address(name, address).allowed


def test_public_addresses_and_localhost():
    rules, local = Rules(["example.com", "localhost"], ["198.41.0.5"]), Destination("localhost", 80)
    assert rules.by_address(Destination("example.com", 80), "198.41.0.4").allowed
    assert not rules.by_address(Destination("example.com", 80), "198.41.0.5").allowed
    assert (
        rules.by_address(local, "::1").allowed and not rules.by_address(local, "10.0.0.1").allowed
    )


@given(st.text() | st.from_regex(r"[0-9a-fx.:\[\]*]{1,20}", fullmatch=True))
def test_normalising_is_idempotent_or_refuses(text):
    with contextlib.suppress(ValueError):
        pattern = Pattern.parse(text)
        assert Pattern.parse(str(pattern)) == pattern and str(pattern).isascii()


@given(st.integers(0, 2**32 - 1))
def test_every_numeric_spelling_is_one_address(number):
    dotted = str(ipaddress.IPv4Address(number))
    spellings = (str(number), hex(number), f"0{number:o}", f"[::ffff:{dotted}]")
    assert set(map(normalise, spellings)) == {dotted}


@given(names, st.lists(names), st.integers(1, 65535))
def test_deny_always_wins(name, others, port):
    rules = Rules([*others, f"{name}:*", "*:*"], [name.upper() + "."])
    assert not rules.by_name(Destination(name, port)).allowed


@given(names, st.integers(1, 300), st.data())
def test_the_server_name_is_found_however_the_hello_is_cut(name, size, data):
    message = _hello(name)[5:]
    pieces = (message[at : at + size] for at in range(0, len(message), size))
    records = b"".join(b"\x16\x03\x01" + len(piece).to_bytes(2) + piece for piece in pieces)
    assert sniffing.is_tls(records) and sniffing.server_name(records) == name
    with pytest.raises(sniffing.Incomplete):
        sniffing.server_name(records[: data.draw(st.integers(0, len(records) - 1))])


@given(st.lists(st.tuples(st.integers(0, 250), st.integers(0, 255)), max_size=6))
def test_a_damaged_hello_is_a_name_or_a_refusal(damage):
    hello = bytearray(_hello("example.com"))
    for at, byte in damage:
        hello[at] = byte
    with contextlib.suppress(ValueError, sniffing.Incomplete):
        assert isinstance(sniffing.server_name(bytes(hello)), str | None)


class Scripted(Stream):
    def __init__(self, data):
        self.pending, self.activity = data, Activity()

    async def _receive(self):
        return b""

    async def write(self, data):
        pass


@given(
    st.binary(max_size=30), st.sampled_from([b"", b"\x05\x01\x00", b"\x05\x01\x00\x05\x01\x00\x01"])
)
def test_any_socks_request_is_a_clean_destination_or_a_refusal(rest, start):
    with contextlib.suppress(ValueError, ConnectionResetError):
        found = asyncio.run(socks.read_request(Scripted(start + rest)))
        assert normalise(found.host) == found.host


@given(st.lists(st.sampled_from([b"se", b"cret", b"secret", b"s", b"x", b""])))
def test_a_secret_is_masked_however_the_stream_is_cut(chunks):
    mask = Mask([b"secret"])
    passed = b"".join(map(mask.feed, chunks)) + mask.flush()
    assert passed == b"".join(chunks).replace(b"secret", b"******")


@given(st.text('secrt "\n', max_size=5).map(str.encode))
def test_what_is_held_back_says_nothing_of_the_secret(guess):
    assert Mask([b"secret"]).feed(guess) == Mask([b"XXXXXX"]).feed(guess)


@given(st.text([chr(code) for code in range(32, 127)], min_size=1).map(str.encode), st.data())
def test_any_value_is_masked_across_a_cut(value, data):
    mask, cut = Mask([value]), data.draw(st.integers(0, len(value)))
    assert mask.feed(value[:cut]) + mask.feed(value[cut:] + b"\n") == b"*" * len(value) + b"\n"


@pytest.mark.parametrize("address", ["64:ff9b::198.41.0.5", "2002:c629:5::1"])
def test_a_denied_address_is_denied_inside_an_ipv6_one(address):
    assert not Rules(["*"], ["198.41.0.5"]).by_address(Destination(address, 80), address).allowed


secrets = st.text([chr(code) for code in range(32, 127)], min_size=8, max_size=40).map(str.encode)


def masked_in_two(value, text, cut):
    mask = Mask([value])
    return mask.feed(text[:cut]) + mask.feed(text[cut:]) + mask.flush()


@given(secrets, st.binary(max_size=7), st.binary(max_size=4), st.integers(0, 70), st.booleans())
def test_no_bit_of_a_secret_is_left_in_base64(value, before, after, cut, url_safe):
    encode = base64.urlsafe_b64encode if url_safe else base64.b64encode
    passed = masked_in_two(value, encode(before + value + after), cut)
    first, last = 8 * len(before) // 6, (8 * len(before + value) - 1) // 6
    assert set(passed[first : last + 1]) == {ord("*")}


@given(secrets, st.integers(0, 120))
def test_an_escaped_secret_is_masked(value, cut):
    for text in (urllib.parse.quote_plus(value), json.dumps(value.decode())[1:-1], value.hex()):
        assert masked_in_two(value, text.encode(), cut) == b"*" * len(text)


@given(st.integers(1, 7), st.integers(0, 80))
def test_what_is_held_back_says_nothing_of_an_encoded_secret(known, padding):
    guess = b"a" * padding + base64.b64encode(b"se/ret+1")[:known]
    assert Mask([b"se/ret+1"]).feed(guess) == Mask([b"XXXXXXXX"]).feed(guess)


def test_secrets_that_overlap_are_both_masked():
    assert Mask([b"abcdefgh", b"efghijkl"]).whole(b"abcdefghijkl") == b"*" * 12
