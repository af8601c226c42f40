"""What calls to a service and to a webhook share: a safe address, a way there, and the meaning of a reply."""

import contextlib
import ipaddress
import os
import re
import ssl
import sys
import urllib.request
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import certifi
import httpx
import socksio
import truststore

from seriatim.assignment.sources.protocol import Refused, Unavailable
from seriatim.errors import InputError

LOOPBACK = ("localhost", "127.0.0.1", "::1")
PASSING = (408, 425, 429, 500, 502, 503, 504)
HEADERS = {"User-Agent": "seriatim", "Accept": "application/json, */*", "Accept-Encoding": "gzip"}


class Endpoint:
    """A checked address, which is never quoted back or logged, since it may hold a secret.

    Requests go straight to httpx's transports, because its clients log every URL at INFO.
    """

    def __init__(self, address: str, token: str | None, what: str) -> None:
        try:
            url = httpx.URL(address)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
            raise InputError(f"The {what} address must be a URL like https://claims.example.com/path.")
        if url.userinfo:
            raise InputError(f"The {what} address holds a user name or password. Give a token instead.")
        local = url.host in LOOPBACK
        token = (token or "").strip()
        if token and url.scheme == "http" and not local:
            raise InputError(
                f"The {what} token would cross the network unencrypted. Use an https:// address."
            )
        if not re.fullmatch(r"[!-~]*", token):
            raise InputError(f"The {what} token must be printable ASCII without spaces.")
        self.url = url
        self._headers = HEADERS | ({"Authorization": f"Bearer {token}"} if token else {})
        self._trusted = _trusted() if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.proxy = None if local else _proxy_for(url)
        # A transport for each call in flight: the work of one shared pool grows with the square of its size.
        self._idle: list[httpx.AsyncHTTPTransport] = []

    @contextlib.asynccontextmanager
    async def call(self, method: str, url: httpx.URL, body: Any = None) -> AsyncIterator[httpx.Response]:
        """Yield a successful response, still unread, or raise `Unavailable` or `Refused`."""
        request = httpx.Request(method, url, headers=self._headers, json=body)
        transport = (
            self._idle.pop() if self._idle else httpx.AsyncHTTPTransport(self._trusted, proxy=self.proxy)
        )
        try:
            async with contextlib.aclosing(await transport.handle_async_request(request)) as response:
                confirm(response)
                yield response
        except (httpx.RequestError, socksio.SOCKSError, ssl.SSLError) as error:  # also a reply cut short
            if "certificate" in str(error).lower():
                raise Refused("its certificate is not trusted; see SSL_CERT_FILE in the manual") from None
            raise Unavailable(f"the connection failed ({type(error).__name__})") from None
        finally:
            self._idle.append(transport)

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()


def confirm(response: httpx.Response) -> None:
    """A redirect is a refusal too: following it could hand claims to another host."""
    status = f"HTTP {response.status_code}"
    if response.status_code in PASSING:
        raise Unavailable(status, _retry_after(response.headers.get("Retry-After", "")))
    if not response.is_success:
        raise Refused(f"{status}, check the token" if response.status_code in (401, 403) else status)


def _trusted() -> ssl.SSLContext:
    """Return the authorities that the environment names, or else the system's and the public ones."""
    if variable := next(filter(os.environ.get, ("SSL_CERT_FILE", "SSL_CERT_DIR")), None):
        try:
            return httpx.create_ssl_context()
        except OSError as error:
            raise InputError(
                f"{variable} names {os.environ[variable]}, which cannot be read as certificates: "
                f"{error.strerror}. Correct the variable, or unset it to use the system's certificates."
            ) from None
    # On Linux, truststore would only read OpenSSL's store again for every connection, which is slow.
    is_native = sys.platform in ("win32", "darwin")
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if is_native else ssl.create_default_context()
    context.load_verify_locations(certifi.where())
    return context


def _proxy_for(url: httpx.URL) -> httpx.Proxy | None:
    """Return the system's proxy for this URL. httpx's own reading of NO_PROXY fails on an IPv6 range."""
    proxies = urllib.request.getproxies()
    address = proxies.get(url.scheme) or proxies.get("all")
    if not address or any(map(urllib.request.proxy_bypass, (url.host, url.netloc.decode()))):
        return None
    for exception in proxies.get("no", "").split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(url.host) in ipaddress.ip_network(exception.strip(), strict=False):
                return None
    try:
        return httpx.Proxy(address if "://" in address else f"http://{address}")
    except (ValueError, httpx.InvalidURL):  # its text may hold a password
        raise InputError(
            f"The proxy in {url.scheme.upper()}_PROXY or ALL_PROXY must be an http://, https:// or socks5:// "
            f"URL. Correct it, or add {url.host} to NO_PROXY."
        ) from None


def _retry_after(header: str) -> float:
    if re.fullmatch(r"\d+(\.\d+)?", header):
        return float(header)
    try:
        when = parsedate_to_datetime(header)
    except ValueError:
        return 0
    return (when.replace(tzinfo=when.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
