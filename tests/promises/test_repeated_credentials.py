"""Promise 15: a host that repeats what an earlier request sent does not reveal the credential."""

import base64
import contextlib
import functools
import gzip
import http.client
import re
import socket
import urllib.parse
import zlib

import pytest
from servers import Handler
from support import sh
from wire import Wire, chunked, head, response, rest, until_end

VALUE = b"canary/token+1234567890"
STARS = b"*" * len(VALUE)
BASIC = base64.b64encode(b"me:" + VALUE)
OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n"
WEBSOCKET = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"


@pytest.fixture
def wire(listener, monkeypatch):
    monkeypatch.setenv("TOKEN", VALUE.decode())
    with contextlib.ExitStack() as stack:
        yield functools.partial(Wire, stack, listener, credential=True)


def test_a_later_jail_and_the_log_get_only_stars(serve, profile, monkeypatch, home):
    def answer(handler):
        kept.append(handler.headers["Authorization"])
        if handler.path == "/gzip":
            handler.reply(200, gzip.compress(f"{kept[1]}\n".encode()), Content_Encoding="gzip")
        else:
            handler.reply(200, f"{kept[0]}\n".encode())

    kept, api = [], serve(tls=True)
    monkeypatch.setattr(Handler, "do_GET", answer)
    monkeypatch.setenv("TOKEN", VALUE.decode())
    path = profile(f'[[network.credentials]]\nenv = "TOKEN"\nhosts = ["{api.host}"]')
    sh(f'curl -su me:$TOKEN {api.url}; curl -sH "Authorization: $TOKEN" {api.url}', path)
    script = f"""for page in basic gzip; do said=$(curl -s --compressed {api.url}/$page)
        echo "$said"; curl -s -o /dev/null "{api.url}/${{said#Basic }}"; done"""
    assert sh(script, path).stdout == f"Basic bWU6{'*' * 31}=\n{STARS.decode()}\n"
    assert kept[:2] == [f"Basic {BASIC.decode()}", VALUE.decode()]
    log = b"".join(file.read_bytes() for file in home.rglob("*") if file.is_file())
    assert b"GET /bWU6*" in log and VALUE not in log and BASIC not in log


@pytest.mark.parametrize("way", ["tls", "plain", "tunnel", "another port"])
def test_every_part_of_an_answer_is_starred(wire, way):
    w = wire(credential="127.0.0.1:1") if way == "another port" else wire()
    if way == "tls":
        client, server = w.secure_request()
    elif way == "tunnel":
        client, server = w.tunnel()
        client.sendall(b"GET / HTTP/1.1\r\nHost: %s\r\n\r\n" % w.host)
    else:
        client, server = w.request()
    assert b"Accept-Encoding: identity" in head(server)
    quoted = urllib.parse.quote(VALUE, safe="").encode()
    server.sendall(
        b"HTTP/1.1 103 Hints\r\nLink: %s\r\n\r\n" % BASIC
        + b"HTTP/1.1 302 %s\r\nLocation: /?t=%s\r\n" % (BASIC, quoted)
        + CHUNKED
        + b"Connection: close\r\n\r\n"
        + chunked(BASIC[:15], BASIC[15:], trailers=b"X-Was: %s\r\n" % BASIC)
    )
    seen = rest(client)
    assert len(re.findall(rb"\*{23,}", seen)) == 5
    assert b"canary" not in seen and BASIC[4:12] not in seen


def test_another_host_is_left_alone(wire):
    client, server = wire(credential="api.example.com").request(more=b"Accept-Encoding: br\r\n")
    assert b"Accept-Encoding: br" in head(server)
    server.sendall(OK + b"Content-Encoding: br\r\nContent-Length: 2\r\n\r\nok")
    assert response(client).read() == b"ok"


def answered(wire, answer, line=b"GET / HTTP/1.1", more=b""):
    client, server = wire().secure_request(line, more)
    head(server)
    server.sendall(answer)
    return client


@pytest.mark.parametrize(("coding", "codec"), [(b"gzip", gzip), (b"deflate", zlib)])
def test_a_compressed_answer_arrives_starred(wire, coding, codec):
    text = bytes(65530) + VALUE + bytes(300_000) + VALUE[:9]
    packed = codec.compress(text) + codec.compress(VALUE[9:])
    fields = b"Content-Encoding: %s\r\nContent-Length: %d\r\n\r\n" % (coding, len(packed))
    body = response(answered(wire, OK + fields + packed)).read()
    assert codec.decompress(body) == (text + VALUE[9:]).replace(VALUE, STARS)


@pytest.mark.parametrize("packed", [gzip.compress(VALUE)[:-9], VALUE], ids=["short", "not gzip"])
def test_damaged_compressed_data_does_not_look_whole(wire, packed):
    answer = OK + b"Content-Encoding: gzip\r\n" + CHUNKED + b"\r\n" + chunked(packed)
    with pytest.raises(http.client.IncompleteRead):
        response(answered(wire, answer)).read()


@pytest.mark.parametrize(
    "start",
    [
        b"200 OK\r\nContent-Encoding: br",
        b"200 OK\r\nContent-Encoding: gzip, gzip",
        b"200 OK\r\nTransfer-Encoding: gzip, chunked",
        b"200 OK\r\nnot a header " + VALUE,
        b"200 OK\r\nContent-Range: bytes 0-5/99",
        b"206 OK\r\nContent-Range: bytes 0-5/99",
        b"206 OK\r\nContent-Type: multipart/byteranges; boundary=a",
        b"101 OK\r\nUpgrade: h2c",
        b"101 OK\r\nUpgrade: websocket\r\nSec-WebSocket-Extensions: permessage-deflate",
    ],
)
def test_an_answer_that_cannot_be_checked_is_refused(wire, start):
    client = answered(wire, b"HTTP/1.1 %s\r\n\r\ncanary\n" % start, more=WEBSOCKET)
    assert b" 502 " in (said := head(client)) and b"canary" not in said + rest(client)


@pytest.mark.parametrize(
    ("method", "start"),
    [
        (b"HEAD", b"200 OK\r\nContent-Encoding: br"),
        (b"GET", b"304 OK\r\nContent-Encoding: br"),
        (b"GET", b"206 OK\r\nContent-Range: items 0-9/99"),
    ],
)
def test_an_answer_that_hides_nothing_passes(wire, method, start):
    client = answered(wire, b"HTTP/1.1 %s\r\n\r\n" % start, method + b" / HTTP/1.1")
    assert start in head(client)


def test_nothing_unreadable_is_offered(wire):
    offers = b"Upgrade: h2c, TLS/1.2, websocket\r\nSec-WebSocket-Extensions: permessage-deflate\r\n"
    _, server = wire().secure_request(more=offers + b"TE: gzip\r\nRange: bytes=0-1,3-4\r\n")
    assert head(server).splitlines()[2:-1] == [
        b"Accept-Encoding: identity",
        b"Upgrade: websocket",
        b"Connection: Upgrade",
    ]


@pytest.mark.parametrize("said", [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"GET /last\r\n\r\n", b""])
def test_no_unread_protocol_is_spoken_on_a_credentials_port(wire, said):
    client, server = wire().tunnel()
    if said:
        client.sendall(said)
        assert client.recv(12) in (b"", b"HTTP/1.1 400")
    with contextlib.suppress(OSError):
        server.sendall(VALUE)
        server.shutdown(socket.SHUT_WR)
    assert VALUE not in until_end(client)[0]


PAGE = b"." * 500 + VALUE + b"," * 500


def ranged(wire, asked, most=None):
    """Ask for a range of PAGE from a server that sends `most` bytes at most."""
    client, server = wire().secure_request(more=b"Range: bytes=%s\r\n" % asked)
    first, last = re.search(rb"Range: bytes=(\d*)-(\d*)", head(server)).groups()
    offsets = range(len(PAGE))
    offsets = offsets[int(first) : int(last or len(PAGE)) + 1] if first else offsets[-int(last) :]
    offsets = offsets[:most]
    server.sendall(
        b"HTTP/1.1 206 OK\r\nContent-Range: bytes %d-%d/%d\r\nContent-Length: %d\r\n\r\n%s"
        % (offsets[0], offsets[-1], len(PAGE), len(offsets), PAGE[offsets.start : offsets.stop])
    )
    return response(client)


@pytest.mark.parametrize(
    ("asked", "most", "first", "last"),
    [
        (b"0-0", None, 0, 0),
        (b"495-510", None, 495, 510),
        (b"505-505", None, 505, 505),
        (b"510-", None, 510, 1022),
        (b"-510", None, 513, 1022),
        (b"1000-9999", None, 1000, 1022),
        (b"0-", 510, 0, 371),
    ],
)
def test_a_range_is_cut_from_the_starred_whole(wire, asked, most, first, last):
    answer = ranged(wire, asked, most)
    assert answer.read() == PAGE.replace(VALUE, STARS)[first : last + 1]
    assert answer.headers["Content-Range"] == f"bytes {first}-{last}/1023"


def test_a_range_past_the_end_is_still_unsatisfiable(wire):
    answer = ranged(wire, b"1023-")
    assert (answer.status, answer.headers["Content-Range"]) == (416, "bytes */1023")


def test_a_websocket_message_is_starred_across_its_fragments(wire):
    frames = [(0x01, VALUE[:9]), (0x89, VALUE), (0x00, VALUE[9:12]), (0x80, VALUE[12:])]
    sent = b"".join(bytes([first, len(data)]) + data for first, data in frames)
    client = answered(wire, b"HTTP/1.1 101 OK\r\n%s\r\n%s" % (WEBSOCKET, sent), more=WEBSOCKET)
    head(client)
    received = []
    with client.makefile("rb") as file:
        while not received or received[-1][0] != 0x80:
            first, length = file.read(2)
            received.append((first, file.read(length)))
    assert received[0][0] == 0x01 and (0x89, STARS) in received
    assert b"".join(data for first, data in received if first != 0x89) == STARS


def test_a_compressed_websocket_frame_ends_the_connection(wire):
    client = answered(wire, b"HTTP/1.1 101 OK\r\n%s\r\n\xc1\x01a" % WEBSOCKET, more=WEBSOCKET)
    head(client)
    assert until_end(client) == (b"", False)
