"""Names are resolved from a table, and every connection goes to one server on loopback."""

import gzip
import ipaddress
import logging
import socket
import ssl
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import quote, unquote

import pytest
import trio
import trustme
from trio.testing import MockClock

from support.fuzzing import LONE_SURROGATE, ODD_PIECES, garbled, rounds
from support.images import noise, saved
from treadle.daemon.config import limits
from treadle.daemon.errors import RequestError
from treadle.daemon.images import fetching, remote
from treadle.daemon.images.image import ImageError

PICTURE = noise(256, 256)
FILE = saved(PICTURE)
PUBLIC, PUBLIC_V6, PRIVATE = "93.184.216.34", "2606:2800:220:1::1", "10.0.0.7"
NAMES = {
    "public.test": [PUBLIC],
    "six.test": [PUBLIC_V6],
    "both.test": [PRIVATE, PUBLIC],
    "private.test": [PRIVATE],
    "localhost": ["127.0.0.1"],
}
SECRET = "SECRET"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.headers)
        _, action, *rest = self.path.split("/", 2)
        with suppress(OSError, TypeError, UnicodeError):  # A damaged path may be any.
            getattr(self, action.partition("?")[0], self.denied)(*map(unquote, rest))

    def answer(self, body=b"", status=200, **headers):
        self.send_response(status, SECRET)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def image(self):
        self.answer(FILE, Content_Type="text/plain")

    def to(self, location):
        self.answer(status=302, Location=location, Set_Cookie="a=b")

    def loop(self):
        self.to("/loop")

    def denied(self):
        self.answer(SECRET.encode(), 403)

    def page(self):
        self.answer(SECRET.encode())

    def garbage(self):
        self.wfile.write(SECRET.encode() + b"\r\n\r\n")

    def packed(self):
        self.answer(gzip.compress(FILE), Content_Encoding="gzip")

    def announced(self):
        self.answer(Content_Length=str(2**40))

    def raw(self):
        """Once, since a damaged answer may redirect to itself."""
        answer, self.server.raw = self.server.raw, b""
        self.wfile.write(answer)

    def silent(self):
        self.rfile.read(1)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def network(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.seen, connected, names = [], [], dict(NAMES)
    threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()

    async def resolve(host, port, **options):
        if found := names.get(host.decode().removesuffix(".")):
            return [(0, 0, 0, "", (each, 0)) for each in found]
        return socket.getaddrinfo(host, port, flags=socket.AI_NUMERICHOST, **options)

    async def connect(host, port, **_):
        connected.append((str(ipaddress.ip_address(host)), port))  # A name would raise.
        local = socket.create_connection(server.server_address)
        return trio.SocketStream(trio.socket.from_stdlib_socket(local))

    monkeypatch.setattr(trio.socket, "getaddrinfo", resolve)
    monkeypatch.setattr(trio, "open_tcp_stream", connect)
    # Trio can make no socket of its own, whatever the code under test does.
    monkeypatch.setattr(trio.socket, "socket", lambda *_, **__: pytest.fail("a stray socket"))
    yield SimpleNamespace(server=server, seen=server.seen, connected=connected, names=names)
    server.shutdown()
    server.server_close()


def refusal(read, *urls, **options):
    with pytest.raises(RequestError, match=r"the image at part\[\d\]") as found:
        read(*urls, **options)
    assert found.value.status == 400
    assert SECRET not in str(found.value)
    return str(found.value)


def via(url):
    return f"http://public.test/to/{quote(url, safe='')}"


@pytest.mark.parametrize(
    ("host", "address"),
    [("public.test:81", (PUBLIC, 81)), ("six.test", (PUBLIC_V6, 80)), ("both.test", (PUBLIC, 80))],
)
def test_the_connection_goes_to_the_address_that_was_checked(read, network, host, address):
    assert read(f"http://{host}/image", with_pixels=True) == [PICTURE.tobytes()]
    assert (network.connected, network.seen[0]["Host"]) == ([address], host)


@pytest.mark.parametrize(
    "host",
    """localhost private.test 127.0.0.1 127.1 2130706433 0x7f.1 0177.0.0.1 0 0.0.0.0 192.168.1.1
    172.16.0.1 169.254.1.1 100.64.0.1 192.0.0.200 224.0.0.1 255.255.255.255 [::] [::1] [fe80::1]
    [fd00::1] [fec0::1] [ff0e::1] [::ffff:127.0.0.1] [::ffff:a00:7] [::10.0.0.7] [64:ff9b::a00:7]
    [64:ff9b:1::1] [2002:a00:7::] [2001::1] unknown.test""".split(),  # noqa: SIM905
)
def test_other_addresses_are_refused_at_first_and_after_a_redirect(read, network, host):
    message = refusal(read, f"http://{host}/image")
    assert "image_hosts" in message or "invalid URL" in message
    assert not network.connected
    assert refusal(read, via(f"http://{host}/image")) == message
    assert network.connected == [(PUBLIC, 80)]


def test_a_public_address_may_be_spelled_in_ipv6():
    for prefix in ("::ffff:", "64:ff9b::"):
        assert fetching.is_public(ipaddress.ip_address(prefix + PUBLIC))


def test_a_name_is_checked_again_when_it_redirects_to_itself(read, network, monkeypatch):
    def rebind(handler):
        network.names["public.test"] = [PRIVATE]
        handler.to("/image")

    monkeypatch.setattr(Handler, "rebind", rebind, raising=False)
    assert "no public address" in refusal(read, "http://public.test/rebind")
    assert network.connected == [(PUBLIC, 80)]


def test_image_hosts_allows_a_host_by_its_name_alone(read):
    allowed = {"allowed_hosts": ["Private.test", "[::1]"]}
    assert read("http://PRIVATE.test./image", "http://[::1]/image", **allowed)
    for url in (f"http://{PRIVATE}/image", f"http://private.test/to/{quote('http://localhost/')}"):
        assert "no public address" in refusal(read, url, **allowed)


def test_no_other_scheme_or_path_is_opened(read, network, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILE)
    for url in (str(path), path.as_uri(), "a.png", "", "ftp://public.test/a", "//public.test/a"):
        assert "must be a data:" in refusal(read, url)
    assert "password" in refusal(read, f"http://me:{SECRET}@public.test/image")
    assert "invalid URL" in refusal(read, "http://public.test:99999/image")
    assert not network.connected
    assert "must be a data:" in refusal(read, via(path.as_uri()))


def test_the_environment_adds_nothing_and_the_log_has_no_url(
    read, network, monkeypatch, tmp_path, caplog
):
    (netrc := tmp_path / "netrc").write_text("default login me password mine")
    monkeypatch.setenv("NETRC", str(netrc))
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, "http://127.0.0.1:9")
    caplog.set_level(logging.INFO)
    read(via(f"/image?key={SECRET}"))
    assert network.connected == [(PUBLIC, 80)] * 2
    assert set(network.seen[1]) == {"Host", "Accept", "Accept-Encoding", "User-Agent"}
    assert SECRET not in caplog.text


def test_errors_repeat_nothing_that_a_private_host_said(read):
    assert "403" in refusal(read, "http://public.test/denied")
    for path in ("denied", "page", "garbage"):
        url = f"http://private.test/{path}?{SECRET}"
        assert "403" not in refusal(read, url, allowed_hosts=["private.test"])


def test_limits_of_size_redirects_and_time(read, monkeypatch):
    image = "http://public.test/image"
    assert "larger than" in refusal(read, "http://public.test/announced")
    assert "more than 5 times" in refusal(read, "http://public.test/loop")
    assert "not a JPEG" in refusal(read, "http://public.test/packed")
    monkeypatch.setattr(limits, "BODY_BYTES", len(FILE) + 1)
    assert "bytes fetched" in refusal(read, image, image)
    monkeypatch.setattr(limits, "IMAGE_BYTES", len(FILE) - 1)
    assert "larger than" in refusal(read, image)
    monkeypatch.setattr(limits, "IMAGE_FETCH_SECONDS", 0.05)
    assert "within 0.05 s" in refusal(read, "http://public.test/silent")


def test_later_turns_show_the_picture_that_was_fetched_for_its_turn(read, network, monkeypatch):
    url, other = "http://public.test/image", noise(256, 256, seed=1)
    read(url)
    monkeypatch.setattr(Handler, "image", lambda handler: handler.answer(saved(other)))
    assert read(url, url, old=1, with_pixels=True) == [PICTURE.tobytes(), other.tobytes()]
    assert read(url, old=1, salt="other", with_pixels=True) == [other.tobytes()]
    monkeypatch.setattr(Handler, "image", Handler.denied)
    assert read(url, url, old=2, with_pixels=True) == [PICTURE.tobytes(), other.tobytes()]
    assert len(network.seen) == 3
    assert "403" in refusal(read, url)


def test_a_url_that_was_never_in_the_newest_turn_is_fetched_each_time(read, network):
    assert read("http://public.test/image", old=1) != [None]
    assert read("http://public.test/image", old=1) != [None]
    assert len(network.seen) == 2


@pytest.mark.parametrize(("limit", "value"), [("_KEPT_BYTES", len(FILE) + 99), ("_KEPT_FILES", 1)])
def test_only_so_many_fetched_files_are_kept(read, network, monkeypatch, limit, value):
    monkeypatch.setattr(remote, limit, value)
    urls = ["http://public.test/image"] * 2
    read(*urls)
    assert all(read(*urls, old=2))
    assert len(network.seen) == 3


def test_old_urls_that_fail_or_hang_are_left_out_and_do_not_delay_a_new_one(read, monkeypatch):
    def hangs(handler):
        clock.jump(limits.IMAGE_FETCH_SECONDS)
        handler.wfile.write(b"H")  # Wakes the reader, which then looks at the clock.
        handler.silent()

    clock, paths = MockClock(), ["denied", "page", *["hangs"] * 4, "image"]
    monkeypatch.setattr(Handler, "hangs", hangs, raising=False)
    urls = (f"http://public.test/{each}" for each in paths)
    *old, new = read(*urls, old=6, with_pixels=True, clock=clock)
    assert (old, new) == ([None] * 6, PICTURE.tobytes())


def test_https_checks_the_certificate_against_the_name(read, network, monkeypatch):
    authority, trusted = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusted)
    monkeypatch.setattr(fetching, "_tls_context", lambda: trusted)
    serving = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("public.test").configure_cert(serving)
    network.server.socket = serving.wrap_socket(network.server.socket, server_side=True)
    assert read("https://public.test/image", with_pixels=True) == [PICTURE.tobytes()]
    assert network.connected == [(PUBLIC, 443)]
    assert "certificate" in refusal(read, "https://both.test/image")


def fetched(url, story):
    """None if it was refused, in words that repeat nothing of the host's."""
    try:
        return trio.run(fetching.fetch, url, (), lambda _: None)
    except ImageError as error:
        message = str(error)
    assert SECRET not in message, story
    return None


def test_a_damaged_url_is_refused_or_leads_to_a_public_address(network):
    urls = ["http://public.test:81/image?a=b#c", f"http://[{PUBLIC_V6}]/image"]
    urls += [f"http://{PRIVATE}/image", "http://a:b@private.test/image", "http://[::1%25lo]/image"]
    pieces = [*ODD_PIECES, "xn--", "\u3002", "@public.test", "@localhost", LONE_SURROGATE]
    for rng in rounds("urls", 150):
        url = garbled(rng.choice(urls), rng, pieces)
        for each in url, via(url.encode(errors="ignore")):
            assert fetched(each, url) in (FILE, None), url
        assert all(ipaddress.ip_address(host).is_global for host, _ in network.connected), url
    assert network.connected


def test_a_damaged_answer_gives_a_file_or_a_refusal(network):
    answers = [
        b"HTTP/1.1 200 SECRET\r\nContent-Length: 4\r\n\r\nfile",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nfile\r\n0\r\n\r\n",
        b"HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 307 To\r\nLocation: //both.test/image\r\n\r\n",
    ]
    for answer, expected in zip(answers, (b"file", b"file", FILE), strict=True):
        network.server.raw = answer
        assert fetched("http://public.test/raw", answer) == expected
    pieces = [b"\xff", *(each.encode() for each in ODD_PIECES)]
    for rng in rounds("answers", 150):
        network.server.raw = answer = garbled(rng.choice(answers), rng, pieces)
        fetched("http://public.test/raw", answer)
    assert {host for host, _ in network.connected} == {PUBLIC}
