"""Facts from HTTP services."""

import re
from typing import Any, Self

import httpx

from seriatim.assignment.claim import Claim
from seriatim.assignment.sources.protocol import Refused
from seriatim.assignment.web import Endpoint

MOST_BYTES = 64 * 2**20
# The names of headers that announce more pages, each with the values that say there are none.
PAGING_HEADERS = {
    r"next-?(page|cursor|token|link)|continuation|has-more": ("0",),
    r"total-pages|page-count": ("0", "1"),
}


class HttpServices:
    """`GET skills`, `workload` and `licenses`, and `POST conflicts`, under one URL. One batch at a time."""

    def __init__(self, url: str, token: str | None = None) -> None:
        self._endpoint = Endpoint(url, token, "service")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *failure: object) -> None:
        await self._endpoint.aclose()

    async def skills(self) -> bytes:
        return await self._call("GET", "skills")

    async def workload(self) -> bytes:
        return await self._call("GET", "workload")

    async def licenses(self) -> bytes:
        return await self._call("GET", "licenses")

    async def conflicts(self, claim: Claim) -> bytes:
        return await self._call("POST", "conflicts", claim.document())

    async def _call(self, method: str, name: str, body: Any = None) -> bytes:
        base, reply = self._endpoint.url, bytearray()
        url = base.copy_with(path=f"{base.path.rstrip('/')}/{name}")
        async with self._endpoint.call(method, url, body) as response:
            if _is_partial(response):
                raise Refused("the reply is one page of several; it must be sent whole")
            async for piece in response.aiter_bytes():
                reply += piece
                if len(reply) > MOST_BYTES:
                    raise Refused(f"the reply is over {MOST_BYTES // 2**20} MiB")
        return bytes(reply)


def _is_partial(response: httpx.Response) -> bool:
    """Return whether the status or a header says that there is more. A key in the body is refused later."""
    headers = response.headers
    if span := re.search(r"(\d{1,18})-(\d{1,18})/(\d{1,18})", headers.get("Content-Range", "")):
        first, last, total = map(int, span.groups())
        if last - first + 1 < total:
            return True
    return bool(
        response.status_code == httpx.codes.PARTIAL_CONTENT
        or re.search(r"""(?i)\brel\s*=\s*["']?[\w ]*\bnext\b""", headers.get("Link", ""))
        or any(
            re.search(pattern, name) and value.lower() not in ("", "null", "false", *unpaged)
            for name, value in headers.items()
            for pattern, unpaged in PAGING_HEADERS.items()
        )
    )
