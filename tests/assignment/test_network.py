"""Proxies, certificates and logs. Every server here is on loopback."""

import datetime
import logging
import os
import socket
import socketserver
import ssl
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from assignment.support import claims, roster, run, scripted, serving
from seriatim.assignment import Refused, Unavailable, Webhook
from seriatim.assignment.services import Endpoint
from seriatim.errors import InputError


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)


@pytest.fixture
def as_if_remote(monkeypatch):
    monkeypatch.setattr("seriatim.assignment.services.LOOPBACK", ())


@pytest.fixture
def tls_webhook(tmp_path):
    """Yields the URL of a webhook, and the file of the certificate that it has signed for itself."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=localhost"), datetime.timedelta(1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False)
        .sign(key, hashes.SHA256())
    )
    pem, file = serialization.Encoding.PEM, tmp_path / "authority.pem"
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file.write_bytes(certificate.public_bytes(pem) + secret)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(204)
            self.end_headers()

    server, context = HTTPServer(("127.0.0.1", 0), Handler), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with serving(server):
        yield f"https://localhost:{server.server_port}/hook", file


def test_a_host_programs_log_never_shows_a_secret_path(ledger, caplog):
    heard = []
    with (
        caplog.at_level(logging.DEBUG),
        scripted(lambda call, _: heard.append(call.path) or (200, b"", {})) as url,
    ):
        run(claims(1), f"{url}/s3cret", ledger, publish=f"{url}/s3cret?key=s3cret")
    assert "/s3cret?key=s3cret" in heard and len(heard) > 1
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize(
    ("url", "direct"),
    [
        ("http://claims.invalid", False),
        ("http://a.corp.invalid", True),
        ("http://[fd00::7]:81", True),
        ("http://10.1.2.3", True),
        ("http://192.0.2.1", False),
    ],
)
def test_no_proxy_may_hold_names_and_ranges(url, direct, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "127.0.0.1:3128")
    monkeypatch.setenv("NO_PROXY", "fd00::/8, .corp.invalid,10.0.0.0/8,[::1]")
    assert (Endpoint(url, None, "webhook").proxy is None) == direct


def test_a_call_goes_through_an_http_proxy(as_if_remote, monkeypatch):
    heard = []
    with scripted(lambda call, _: heard.append(call.path) or (200, b"", {})) as url:
        monkeypatch.setenv("HTTP_PROXY", url)
        monkeypatch.setenv("NO_PROXY", "fd00::/8")
        Webhook(f"{url}/hook").send([])
    assert heard == [f"{url}/hook"]


def test_a_call_goes_through_a_socks_proxy(as_if_remote, monkeypatch):
    heard, greetings = [], iter([b"\x05\x00", b"nonsense"])

    class Socks(socketserver.BaseRequestHandler):
        def handle(self):
            for reply in next(greetings), b"\x05\x00\x00\x01" + bytes(6), b"HTTP/1.1 204 OK\r\n\r\n":
                heard.append(self.request.recv(4096))
                self.request.sendall(reply)
                if reply == b"nonsense":
                    return
            while self.request.recv(4096):
                pass

    with serving(socketserver.TCPServer(("127.0.0.1", 0), Socks)) as proxy:
        address = f"127.0.0.1:{proxy.server_address[1]}"
        monkeypatch.setenv("ALL_PROXY", f"socks5://{address}")
        Webhook(f"http://{address}/hook").send([])
        assert heard[2].startswith(b"POST /hook")
        with pytest.raises(Unavailable, match="connection failed"):
            Webhook(f"http://{address}/hook").send([])


def test_an_unusable_proxy_is_named_without_its_password(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks4://me:s3cret@127.0.0.1:1080")
    with pytest.raises(InputError, match="ALL_PROXY must be") as refusal:
        Webhook("https://claims.invalid/hook")
    assert "s3cret" not in str(refusal.value)


def test_a_silent_webhook_times_out(monkeypatch):
    monkeypatch.setattr("seriatim.assignment.outbox.WEBHOOK_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(Unavailable, match="timed out"):
        Webhook(f"http://127.0.0.1:{silent.getsockname()[1]}").send([])


@pytest.mark.parametrize("name", ["gone.pem", "empty.pem"])
def test_a_stale_certificate_file_is_named_and_matters_only_to_https(name, ledger, tmp_path, monkeypatch):
    (tmp_path / "empty.pem").touch()
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / name))
    with pytest.raises(InputError, match=f"SSL_CERT_FILE names .*{name}"):
        Webhook("https://claims.invalid/hook")
    with scripted(lambda *call: (200, b"", {})) as url:
        assert run(claims(1), roster("a"), ledger, publish=url).summary.unpublished == 0


def test_a_private_authority_is_trusted_once_the_system_or_the_environment_names_it(tls_webhook, monkeypatch):
    url, file = tls_webhook
    with pytest.raises(Refused, match="certificate is not trusted"):
        Webhook(url).send([])
    with monkeypatch.context() as system:
        system.setattr(
            ssl.SSLContext, "set_default_verify_paths", lambda self: self.load_verify_locations(file)
        )
        Webhook(url).send([])
    monkeypatch.setenv("SSL_CERT_FILE", str(file))
    Webhook(url).send([])


def test_windows_asks_the_system_about_certificates(monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    assert type(Endpoint("https://localhost", None, "webhook")._ssl).__module__.startswith("truststore")
