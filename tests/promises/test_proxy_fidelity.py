"""The proxy loses no data, and passes on how a stream ended (RFC 9110 and 9112)."""

import concurrent.futures
import contextlib
import fcntl
import functools
import http.client
import select
import socket
import termios

import pytest
from support import eventually
from wire import Wire, chunked, head, reset, response, rest, until_end

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n"
UPGRADE = b"Connection: Upgrade\r\nUpgrade: shout\r\n"


@pytest.fixture
def wire(listener, monkeypatch):
    monkeypatch.setenv("TOKEN", "canary-token")
    with contextlib.ExitStack() as stack:
        yield functools.partial(Wire, stack, listener)


@pytest.fixture(params=["tunnel", "socks", "port", "upgrade"])
def stream(request, wire):
    """A wire, and the two ends of a stream that its proxy passes unread."""
    w = wire(forward=request.param == "port")
    if request.param == "tunnel":
        client, server = w.tunnel()
    elif request.param == "upgrade":
        client, server = w.request(more=UPGRADE)
        head(server)
        server.sendall(b"HTTP/1.1 101 OK\r\n%s\r\n" % UPGRADE)
        head(client)
    else:
        client = w.dial()
        if request.param == "socks":
            port = w.listener.getsockname()[1].to_bytes(2)
            client.sendall(b"\x05\x01\x00\x05\x01\x00\x01\x7f\0\0\x01" + port)
            with client.makefile("rb") as file:
                file.read(12)
        server = w.accept()
    client.sendall(b"\0")
    assert server.recv(1) == b"\0"
    return w, client, server


def send_then(end, sock, data):
    sock.sendall(data)
    assert eventually(lambda: fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)) == bytes(4))
    end(sock)


@pytest.mark.parametrize("size", [5, 3_000_000])
@pytest.mark.parametrize("from_server", [True, False])
def test_a_stream_ends_as_its_sender_ended_it(stream, from_server, size):
    _, receiver, sender = stream
    if not from_server:
        receiver, sender = sender, receiver
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(send_then, reset, sender, bytes(size))
        data, clean = until_end(receiver)
    assert (len(data), clean) == (size, False)


def test_a_stream_that_is_closed_ends_cleanly(stream):
    _, client, server = stream
    send_then(socket.socket.close, server, b"whole")
    assert until_end(client) == (b"whole", True)


def test_a_slow_reader_gets_all_that_came_before_a_reset(stream):
    _, client, server = stream
    send_then(reset, server, bytes(200_000))
    client.sendall(b"the proxy learns of the reset from this write")
    data, clean = until_end(client)
    assert (len(data), clean) == (200_000, False)


def test_a_stream_that_is_open_when_the_jail_closes_is_reset(stream):
    w, client, server = stream
    w.proxy.close()
    assert until_end(client) == until_end(server) == (b"", False)


def test_a_reset_before_the_first_byte_of_a_tunnel_is_passed_on(wire):
    client, server = wire().tunnel()
    reset(server)
    assert until_end(client) == (b"", False)


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("tls", [True, False])
@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
def test_a_close_delimited_body_is_whole_only_if_it_ended_properly(wire, version, tls, whole):
    if tls:
        client, server = wire(credential=True).secure_request(b"GET / HTTP/" + version)
    else:
        client, server = wire().request(b"GET http://%s/ HTTP/" + version)
    head(server)
    server.sendall(OK + b"\r\nsome\n")
    head(client)
    if tls and whole:
        with contextlib.suppress(OSError):
            server.unwrap()
    if tls or whole:
        server.close()
    else:
        reset(server)
    body, clean = until_end(client)
    assert b"some\n" in body
    assert (clean if version == b"1.0" else body.endswith(b"0\r\n\r\n")) == whole


def test_an_old_client_learns_that_a_chunked_body_was_cut_short(wire):
    client, server = wire().request(b"GET http://%s/ HTTP/1.0")
    head(server)
    server.sendall(OK + CHUNKED + b"\r\n4\r\nsome\r\n")
    server.close()
    head(client)
    assert until_end(client) == (b"some", False)


def test_a_body_with_a_length_needs_no_closing_alert(wire):
    client, server = wire(credential=True).secure_request()
    head(server)
    server.sendall(OK + b"Content-Length: 4\r\n\r\nsome")
    server.close()
    assert response(client).read() == b"some"


def test_a_missing_closing_alert_is_passed_on_after_an_upgrade(wire):
    client, server = wire(credential=True).secure_request(more=UPGRADE)
    head(server)
    server.sendall(b"HTTP/1.1 101 OK\r\n%s\r\nsome\ncanary-tok" % UPGRADE)
    server.close()
    head(client)
    assert until_end(client) == (b"some\n", False)


def test_trailers_pass_both_ways(wire):
    fields = CHUNKED + b"Connection: X-Hop\r\n"
    body = chunked(b"data", trailers=b"X-Sum: 7\r\nX-Hop: 1\r\nContent-Length: 9\r\nHost: a\r\n")
    client, server = wire().request(b"PUT http://%s/ HTTP/1.1", fields)
    client.sendall(body)
    head(server)
    assert head(server) == chunked(b"data", trailers=b"X-Sum: 7\r\n")
    server.sendall(OK + fields + b"\r\n" + body)
    head(client)
    assert head(client) == chunked(b"data", trailers=b"X-Sum: 7\r\n")


def test_an_old_client_gets_the_body_without_trailers(wire):
    client, server = wire().request(b"GET http://%s/ HTTP/1.0", UPGRADE + b"Expect: a\r\n")
    assert names(head(server)) == {b"host"}
    server.sendall(OK + CHUNKED + b"\r\n" + chunked(b"data", trailers=b"X-Sum: 7\r\n"))
    head(client)
    assert until_end(client) == (b"data", True)


def names(message):
    return {line.partition(b":")[0].lower() for line in message.strip().splitlines()[1:]}


def test_hop_by_hop_fields_stop_at_the_proxy(wire):
    fields = (
        b"Connection: X-One , keep-alive\r\nConnection: x-two,content-length\r\nX-One: 1\r\n"
        b"X-Two: 2\r\nKeep-Alive: timeout=5\r\nTE: gzip\r\nX-Kept: 3\r\nContent-Length: 2\r\n"
    )
    client, server = wire().request(b"PUT http://%s/ HTTP/1.1", fields)
    client.sendall(b"up")
    assert names(head(server)) == {b"host", b"x-kept", b"content-length"}
    assert server.recv(9) == b"up"
    server.sendall(b"HTTP/1.1 103 Hints\r\nConnection: X-One\r\nX-One: 1\r\nLink: a\r\n\r\n")
    server.sendall(OK + fields + b"Upgrade: h2\r\n\r\nok")
    assert names(head(client)) == {b"link"}
    assert names(head(client)) == {b"x-kept", b"content-length"}


def test_the_proxy_makes_the_clients_offers_in_its_own_name(wire):
    offers = b"HTTP2-Settings: AA\r\nTE: trailers\r\nUpgrade: h2c\r\n"
    _, server = wire().request(more=offers + b"Connection: upgrade, te, http2-settings, a\r\n")
    assert head(server).endswith(offers + b"Connection: HTTP2-Settings, TE, Upgrade\r\n\r\n")


@pytest.mark.parametrize("fields", [b"", b"Connection: close\r\nContent-Length: 0\r\n"])
def test_a_client_is_told_that_the_server_will_close(wire, fields):
    client, server = wire().request()
    server.sendall(OK + fields + b"\r\n")
    assert b"connection: close" in head(client).lower()


def test_a_request_with_two_framings_ends_its_connection(wire):
    client, server = wire().request(b"PUT http://%s/ HTTP/1.1", CHUNKED + b"Content-Length: 3\r\n")
    client.sendall(chunked(b"a"))
    assert b"content-length" not in names(head(server))
    head(server)
    server.sendall(OK + b"Content-Length: 0\r\n\r\n")
    assert b"connection: close" in head(client).lower() and rest(client) == b""


def test_options_for_a_whole_server_stays_so(wire):
    _, server = wire().request(b"OPTIONS http://%s HTTP/1.1")
    assert head(server).startswith(b"OPTIONS * ")


def test_a_reset_in_a_body_is_not_lost_to_an_upload_that_fails_first(wire):
    client, server = wire().request(b"PUT http://%s/ HTTP/1.1", b"Content-Length: 99999999\r\n")
    client.setblocking(False)
    while select.select([], [client], [], 0.2)[1]:  # Until the proxy waits to write.
        client.send(bytes(1 << 16))
    client.settimeout(20)
    send_then(reset, server, OK + b"\r\nsome")
    with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
        response(client).read()
