"""What calls to a service and to a webhook share: a safe address, and the meaning of a failure."""

import contextlib
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from seriatim.assignment.sources.protocol import Refused, Unavailable
from seriatim.errors import InputError

LOOPBACK = ("localhost", "127.0.0.1", "::1")
PASSING = (408, 425, 429, 500, 502, 503, 504)


def client_options(address: str, token: str | None, what: str) -> dict[str, Any]:
    """Checked options for an httpx client. The address is never quoted back: it may hold a secret."""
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
        raise InputError(f"The {what} token would cross the network unencrypted. Use an https:// address.")
    if not re.fullmatch(r"[!-~]*", token):
        raise InputError(f"The {what} token must be printable ASCII without spaces.")
    return {
        "headers": {"Authorization": f"Bearer {token}"} if token else {},
        "verify": httpx.create_ssl_context(),
        "trust_env": not local,  # a proxy has no business with a call to this machine
    }


@contextlib.contextmanager
def network_failures() -> Iterator[None]:
    try:
        yield
    except httpx.RequestError as error:  # a reply cut short of its length is one of these
        raise Unavailable(f"the connection failed ({type(error).__name__})") from None


def confirm(response: httpx.Response) -> None:
    """A redirect is a refusal too: following it could hand claims to another host."""
    status = f"HTTP {response.status_code}"
    if response.status_code in PASSING:
        raise Unavailable(status, _retry_after(response.headers.get("Retry-After", "")))
    if not response.is_success:
        raise Refused(f"{status}, check the token" if response.status_code in (401, 403) else status)


def _retry_after(header: str) -> float:
    if re.fullmatch(r"\d+(\.\d+)?", header):
        return float(header)
    try:
        when = parsedate_to_datetime(header)
    except ValueError:
        return 0
    return (when.replace(tzinfo=when.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
