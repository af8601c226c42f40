"""Facts from HTTP services."""

from typing import Any, Self

import httpx

from seriatim.assignment.claim import Claim
from seriatim.assignment.sources.protocol import Refused
from seriatim.assignment.web import client_options, confirm, network_failures

MOST_BYTES = 64 * 2**20


class HttpServices:
    """`GET skills`, `workload` and `licenses`, and `POST conflicts`, under one URL. One batch at a time."""

    def __init__(self, url: str, token: str | None = None) -> None:
        self._options = client_options(url, token, "service")
        self._url = httpx.URL(url)
        # A client for each call in flight: the work of one shared pool grows with the square of its size.
        self._idle: list[httpx.AsyncClient] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *failure: object) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    async def skills(self) -> bytes:
        return await self._call("GET", "skills")

    async def workload(self) -> bytes:
        return await self._call("GET", "workload")

    async def licenses(self) -> bytes:
        return await self._call("GET", "licenses")

    async def conflicts(self, claim: Claim) -> bytes:
        return await self._call("POST", "conflicts", claim.document())

    async def _call(self, method: str, name: str, body: Any = None) -> bytes:
        url = self._url.copy_with(path=f"{self._url.path.rstrip('/')}/{name}")
        client = self._idle.pop() if self._idle else httpx.AsyncClient(timeout=None, **self._options)
        reply = bytearray()
        try:
            with network_failures():
                async with client.stream(method, url, json=body) as response:
                    confirm(response)
                    async for piece in response.aiter_bytes():
                        reply += piece
                        if len(reply) > MOST_BYTES:
                            raise Refused(f"the reply is over {MOST_BYTES // 2**20} MiB")
        finally:
            self._idle.append(client)
        return bytes(reply)
