"""The HTTP clients of the look-up services and of webhooks."""

import asyncio
import contextlib
import ipaddress
import json
import os
import re
import ssl
import sys
import urllib.request
from base64 import b64encode
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote_plus, urlencode

import certifi
import httpx
import socksio
import truststore

from seriatim.assignment.facts import Claim, Refused, Unavailable
from seriatim.assignment.replies import Document, MorePages, join_pages, next_page, parse
from seriatim.errors import InputError, suggestion
from seriatim.runtime.concurrency import to_daemon_thread

TOKEN_VARIABLE = "SERIATIM_SERVICE_TOKEN"
LOOKUPS = ("skills", "workload", "licenses", "conflicts")
MAX_REPLY_BYTES = 64 * 2**20
MAX_PAGES = 10_000
LOOPBACK = ("localhost", "127.0.0.1", "::1")
_TRANSIENT_STATUSES = (408, 425, 500, 502, 503, 504)
_HEADERS = {"User-Agent": "seriatim", "Accept": "application/json, */*", "Accept-Encoding": "gzip"}

Token = str | Callable[[], str | Awaitable[str]]
"""A token is text, or a function that is asked for one at first and again whenever it has been refused."""


class Throttled(Unavailable):
    """A service asked for fewer calls. The rate is lowered, and the call is repeated until its deadline."""


class Rejected(Refused):
    """A server refused a request with this HTTP status."""

    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP {status}" + ", check the token" * (status in (401, 403)))
        self.status = status


class HttpServices(contextlib.AbstractAsyncContextManager["HttpServices"]):
    """This source takes its facts from four HTTP services. It serves one batch or router at a time.

    Args:
        url: The URL under which `skills`, `workload` and `licenses` answer a GET, and `conflicts` a POST.
        token: The bearer token for that URL, or a function that returns a fresh one.
        services: The whole URL and the token of each look-up that is served elsewhere.

    Examples:
        >>> from seriatim.assignment import HttpServices
        >>> screening = "https://compliance.example.com/v2/screen", lambda: "a-fresh-token"
        >>> roster = HttpServices("https://hr.example.com/api", "a-token", {"conflicts": screening})
    """

    def __init__(
        self,
        url: str | None = None,
        token: Token | None = None,
        services: Mapping[str, tuple[str, Token | None]] | None = None,
    ) -> None:
        self._routes: dict[str, tuple[Endpoint, httpx.URL]] = {}
        if url is not None:
            shared = Endpoint(url, token, "service")
            for name in LOOKUPS:
                self._routes[name] = (
                    shared,
                    shared.url.copy_with(path=f"{shared.url.path.rstrip('/')}/{name}"),
                )
        for name, (address, own_token) in (services or {}).items():
            if name not in LOOKUPS:
                raise InputError(f"{name} is not a look-up; {suggestion(name, LOOKUPS)}")
            endpoint = Endpoint(address, own_token, f"{name} service")
            self._routes[name] = endpoint, endpoint.url

    async def __aexit__(self, *failure: object) -> None:
        for endpoint, _ in self._routes.values():
            await endpoint.aclose()

    async def skills(self) -> Any:
        return await self._call("skills")

    async def workload(self) -> Any:
        return await self._call("workload")

    async def licenses(self) -> Any:
        return await self._call("licenses")

    async def conflicts(self, claim: Claim) -> Any:
        return await self._call("conflicts", json.dumps(claim.to_dict()).encode())

    async def _call(self, name: str, body: bytes | None = None) -> Document | MorePages:
        if name not in self._routes:
            raise Refused("it has no URL")
        endpoint, first = self._routes[name]

        async def fetch(urls: list[httpx.URL], pages: list[Document], size: int) -> Document | MorePages:
            async with endpoint.request(urls[-1], body) as response:
                content = await _read(response, MAX_REPLY_BYTES - size)
            pages = [*pages, parse(content)]
            if (following := next_page(urls[-1], response, pages)) is None:
                return join_pages(pages)
            if following in urls or len(pages) == MAX_PAGES:
                raise Refused("its pages never end")
            return MorePages(partial(fetch, [*urls, following], pages, size + len(content)))

        return await fetch([first], [], 0)


class ClientCredentials:
    """This is a token that an OAuth 2.0 server issues to a client, and issues again when it has expired.

    Examples:
        >>> from seriatim.assignment import ClientCredentials, HttpServices
        >>> token = ClientCredentials("https://login.example.com/token", "router", "a-secret", "roster.read")
        >>> roster = HttpServices("https://hr.example.com/api", token)
    """

    def __init__(self, url: str, client_id: str, client_secret: str, scope: str | None = None) -> None:
        # RFC 6749, section 2.3.1, has both parts form-encoded before they are joined.
        pair = f"{quote_plus(client_id)}:{quote_plus(client_secret)}"
        self._endpoint = Endpoint(url, b64encode(pair.encode()).decode(), "OAuth", scheme="Basic")
        self._form = urlencode({"grant_type": "client_credentials"} | ({"scope": scope} if scope else {}))

    async def __call__(self) -> str:
        endpoint, headers = self._endpoint, {"Content-Type": "application/x-www-form-urlencoded"}
        try:
            async with endpoint.request(endpoint.url, self._form.encode(), headers) as response:
                return str(parse(await _read(response, MAX_REPLY_BYTES)).get("access_token") or "")
        except Refused as error:
            raise Refused(f"the OAuth server gave no token ({error})") from None
        finally:
            await endpoint.aclose()


def token_from_environment(name: str) -> Token | None:
    """Return the token that the variables `SERIATIM_<NAME>_*` give, in one of their three ways."""
    prefix = f"SERIATIM_{name.upper()}_"
    given = {key.removeprefix(prefix): text for key, text in os.environ.items() if key.startswith(prefix)}
    if len(ways := [prefix + way for way in ("TOKEN", "TOKEN_FILE", "TOKEN_URL") if given.get(way)]) > 1:
        raise InputError(f"{' and '.join(ways)} are both set. Keep one.")
    if file := given.get("TOKEN_FILE"):
        if not os.access(file, os.R_OK):
            raise InputError(f"{prefix}TOKEN_FILE does not name a file that can be read.")
        return partial(Path(file).read_text, "utf-8-sig")
    if url := given.get("TOKEN_URL"):
        if not (given.get("CLIENT_ID") and given.get("CLIENT_SECRET")):
            raise InputError(f"{prefix}TOKEN_URL needs {prefix}CLIENT_ID and {prefix}CLIENT_SECRET too.")
        return ClientCredentials(url, given["CLIENT_ID"], given["CLIENT_SECRET"], given.get("SCOPE"))
    return given.get("TOKEN")


class Endpoint:
    """An endpoint is a checked URL and its token. Neither is ever quoted or logged.

    Requests go straight to httpx's transports, because its clients log every URL at INFO.
    """

    def __init__(self, address: str, token: Token | None, role: str, scheme: str = "Bearer") -> None:
        try:
            url = httpx.URL(address)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
            raise InputError(f"The {role} address must be a URL like https://claims.example.com/path.")
        if url.userinfo:
            raise InputError(f"The {role} address holds a user name or password. Give a token instead.")
        self._issue = token if callable(token) else None
        self._token = token.strip() if isinstance(token, str) else ""
        if (self._issue or self._token) and url.scheme == "http" and url.host not in LOOPBACK:
            raise InputError(f"The {role} token would cross the network unencrypted. Use an https:// URL.")
        if self._token and not is_token(self._token):
            raise InputError(f"The {role} token must be printable ASCII without spaces.")
        self.url, self._scheme = url, scheme
        self.proxy = None if url.host in LOOPBACK else _proxy_for(url)
        self._ssl = _ssl_context() if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._refreshing = asyncio.Lock()
        # Each call in flight has its own transport, since a shared pool's work grows with its size squared.
        self._idle: list[httpx.AsyncHTTPTransport] = []

    @contextlib.asynccontextmanager
    async def request(
        self, url: httpx.URL, body: bytes | None = None, headers: Mapping[str, str] = {}
    ) -> AsyncIterator[httpx.Response]:
        """Yield the unread response to a GET, or to a POST of `body`, or raise Unavailable or Refused."""
        token = self._token or await self._refresh("")
        usual = _HEADERS | ({"Authorization": f"{self._scheme} {token}"} if token else {})
        usual |= {"Content-Type": "application/json"} if body else {}
        request = httpx.Request("POST" if body else "GET", url, headers={**usual, **headers}, content=body)
        transport = self._idle.pop() if self._idle else httpx.AsyncHTTPTransport(self._ssl, proxy=self.proxy)
        try:
            async with contextlib.aclosing(await transport.handle_async_request(request)) as response:
                if response.status_code == httpx.codes.UNAUTHORIZED and await self._refresh(token) != token:
                    raise Unavailable("HTTP 401, check the token")  # the next try has the new one
                raise_for_status(response)
                yield response
        except (httpx.RequestError, socksio.SOCKSError, ssl.SSLError) as error:
            if "certificate" in str(error).lower():
                raise Refused("its certificate is not trusted; see SSL_CERT_FILE in the manual") from None
            raise Unavailable(f"the connection failed ({type(error).__name__})") from None
        finally:
            self._idle.append(transport)

    async def aclose(self) -> None:
        self._refreshing = asyncio.Lock()  # the next call may come from another event loop
        while self._idle:
            await self._idle.pop().aclose()

    async def _refresh(self, refused: str) -> str:
        """Return the current token. Of the calls that one token failed, only the first renews it."""
        async with self._refreshing:
            if self._issue and self._token == refused:
                issued = await to_daemon_thread(self._issue)
                token = (issued if isinstance(issued, str) else await issued).strip()
                if not is_token(token):
                    raise Unavailable("its new token is empty, or is not printable ASCII without spaces")
                self._token = token
        return self._token


def is_token(text: str) -> bool:
    return bool(re.fullmatch(r"[!-~]+", text))


def raise_for_status(response: httpx.Response) -> None:
    """Raise unless the status is a success. Following a redirect could hand claims to another host."""
    status = response.status_code
    if status == httpx.codes.TOO_MANY_REQUESTS or status in _TRANSIENT_STATUSES:
        kind = Unavailable if status in _TRANSIENT_STATUSES else Throttled
        raise kind(f"HTTP {status}", _retry_after_seconds(response.headers.get("Retry-After", "")))
    if not response.is_success:
        raise Rejected(status)


async def _read(response: httpx.Response, limit: int) -> bytearray:
    content = bytearray()
    async for piece in response.aiter_bytes():
        content += piece
        if len(content) > limit:
            raise Refused(f"the reply is over {MAX_REPLY_BYTES // 2**20} MiB")
    return content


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
