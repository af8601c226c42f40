"""The HTTP clients of the look-up services and of webhooks."""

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

from seriatim.assignment.facts import Claim, Refused, Unavailable
from seriatim.errors import InputError

TOKEN_VARIABLE = "SERIATIM_SERVICE_TOKEN"
MAX_REPLY_BYTES = 64 * 2**20
LOOPBACK = ("localhost", "127.0.0.1", "::1")
_TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_HEADERS = {"User-Agent": "seriatim", "Accept": "application/json, */*", "Accept-Encoding": "gzip"}
# A header that matches one of these patterns announces more pages, unless it has one of the listed values.
_PAGING_HEADERS = {
    r"next-?(page|cursor|token|link)|continuation|has-more": ("0",),
    r"total-pages|page-count": ("0", "1"),
}


class HttpServices(contextlib.AbstractAsyncContextManager["HttpServices"]):
    """This source takes its facts from four HTTP services. It serves one batch at a time.

    Args:
        url: The URL under which `skills`, `workload` and `licenses` answer a GET, and `conflicts` a POST.
        token: A bearer token. It needs an `https://` URL, except on loopback.
    """

    def __init__(self, url: str, token: str | None = None) -> None:
        self._endpoint = Endpoint(url, token, "service")

    async def __aexit__(self, *failure: object) -> None:
        await self._endpoint.aclose()

    async def skills(self) -> bytes:
        return await self._call("GET", "skills")

    async def workload(self) -> bytes:
        return await self._call("GET", "workload")

    async def licenses(self) -> bytes:
        return await self._call("GET", "licenses")

    async def conflicts(self, claim: Claim) -> bytes:
        return await self._call("POST", "conflicts", claim.to_dict())

    async def _call(self, method: str, name: str, body: Any = None) -> bytes:
        base, reply = self._endpoint.url, bytearray()
        url = base.copy_with(path=f"{base.path.rstrip('/')}/{name}")
        async with self._endpoint.request(method, url, body) as response:
            if _has_more_pages(response):
                raise Refused("the reply is one page of several; it must be sent whole")
            async for piece in response.aiter_bytes():
                reply += piece
                if len(reply) > MAX_REPLY_BYTES:
                    raise Refused(f"the reply is over {MAX_REPLY_BYTES // 2**20} MiB")
        return bytes(reply)


class Endpoint:
    """An endpoint is a checked URL. It is never quoted or logged, since it may hold a secret.

    Requests go straight to httpx's transports, because its clients log every URL at INFO.
    """

    def __init__(self, address: str, token: str | None, role: str) -> None:
        try:
            url = httpx.URL(address)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
            raise InputError(f"The {role} address must be a URL like https://claims.example.com/path.")
        if url.userinfo:
            raise InputError(f"The {role} address holds a user name or password. Give a token instead.")
        token = (token or "").strip()
        if token and url.scheme == "http" and url.host not in LOOPBACK:
            raise InputError(f"The {role} token would cross the network unencrypted. Use an https:// URL.")
        if not re.fullmatch(r"[!-~]*", token):
            raise InputError(f"The {role} token must be printable ASCII without spaces.")
        self.url = url
        self.proxy = None if url.host in LOOPBACK else _proxy_for(url)
        self._headers = _HEADERS | ({"Authorization": f"Bearer {token}"} if token else {})
        self._ssl = _ssl_context() if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # Each call in flight has its own transport, since a shared pool's work grows with its size squared.
        self._idle: list[httpx.AsyncHTTPTransport] = []

    @contextlib.asynccontextmanager
    async def request(self, method: str, url: httpx.URL, body: Any = None) -> AsyncIterator[httpx.Response]:
        """Yield a successful response, still unread, or raise Unavailable or Refused."""
        request = httpx.Request(method, url, headers=self._headers, json=body)
        transport = self._idle.pop() if self._idle else httpx.AsyncHTTPTransport(self._ssl, proxy=self.proxy)
        try:
            async with contextlib.aclosing(await transport.handle_async_request(request)) as response:
                raise_for_status(response)
                yield response
        except (httpx.RequestError, socksio.SOCKSError, ssl.SSLError) as error:
            if "certificate" in str(error).lower():
                raise Refused("its certificate is not trusted; see SSL_CERT_FILE in the manual") from None
            raise Unavailable(f"the connection failed ({type(error).__name__})") from None
        finally:
            self._idle.append(transport)

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()


def raise_for_status(response: httpx.Response) -> None:
    """Raise unless the status is a success. Following a redirect could hand claims to another host."""
    status = f"HTTP {response.status_code}"
    if response.status_code in _TRANSIENT_STATUSES:
        raise Unavailable(status, _retry_after_seconds(response.headers.get("Retry-After", "")))
    if not response.is_success:
        raise Refused(f"{status}, check the token" if response.status_code in (401, 403) else status)


def _has_more_pages(response: httpx.Response) -> bool:
    """Return whether the status or a header says that there is more. A key in the body is refused later."""
    headers = response.headers
    if span := re.search(r"(\d{1,18})-(\d{1,18})/(\d{1,18})", headers.get("Content-Range", "")):
        first, last, total = map(int, span.groups())
        if last - first + 1 < total:
            return True
    for pattern, single_page in _PAGING_HEADERS.items():
        values = {value.lower() for name, value in headers.items() if re.search(pattern, name)}
        if values - {"", "null", "false", *single_page}:
            return True
    has_next_link = re.search(r"""(?i)\brel\s*=\s*["']?[\w ]*\bnext\b""", headers.get("Link", ""))
    return response.status_code == httpx.codes.PARTIAL_CONTENT or bool(has_next_link)


def _ssl_context() -> ssl.SSLContext:
    """Trust the authorities that the environment names, or else the system's and the public ones."""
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


def _retry_after_seconds(header: str) -> float:
    if re.fullmatch(r"\d+(\.\d+)?", header):
        return float(header)
    try:
        when = parsedate_to_datetime(header)
    except ValueError:
        return 0
    return (when.replace(tzinfo=when.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
