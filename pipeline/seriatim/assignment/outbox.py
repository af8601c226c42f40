"""Telling other systems. A message is sent after its entry is written, and again until it is confirmed."""

import asyncio
import json
import os
from os import PathLike
from pathlib import Path
from typing import Any

import httpx

from seriatim.assignment.ledger.database import Location
from seriatim.assignment.ledger.entries import Entry
from seriatim.assignment.ledger.store import open_ledger
from seriatim.assignment.sources.protocol import Refused, Unavailable
from seriatim.assignment.web import client_options, confirm, network_failures
from seriatim.errors import InputError, RunError
from seriatim.execution.coordinator import retrying, run_sync

MESSAGES_PER_SEND = 500
WEBHOOK_SECONDS = 10
LONGEST_PAUSE_SECONDS = 60

Message = dict[str, Any]


class JsonLines:
    def __init__(self, path: str | PathLike[str]) -> None:
        self.path, self.name = Path(path), str(path)
        try:
            if self.path.exists():
                with self.path.open("rb") as file:
                    if file.read(1) not in (b"", b"{"):
                        raise InputError(
                            f"{path} holds something other than JSON lines. Publish to another file."
                        )
        except OSError as error:
            raise InputError(f"Cannot publish to {path}: {error.strerror}.") from None

    def send(self, messages: list[Message]) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                if file.read(1) not in (b"", b"\n"):  # a crash tore the last line; it is about to come again
                    file.write(b"\n")
                file.write("".join(json.dumps(message) + "\n" for message in messages).encode())
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise Refused(error.strerror) from None


class Webhook:
    def __init__(self, url: str, token: str | None = None) -> None:
        self._url, self._options = url, client_options(url, token, "webhook")
        self.name = f"the webhook on {httpx.URL(url).host}"  # the path of a webhook is often its secret

    def send(self, messages: list[Message]) -> None:
        with network_failures():
            confirm(
                httpx.post(self._url, json={"messages": messages}, timeout=WEBHOOK_SECONDS, **self._options)
            )


Receiver = JsonLines | Webhook
Destination = Receiver | str | PathLike[str]


def receiver_at(to: Destination) -> Receiver:
    if isinstance(to, Receiver):
        return to
    if "://" in str(to):
        return Webhook(str(to), os.environ.get("SERIATIM_WEBHOOK_TOKEN"))
    return JsonLines(to)


def publish(ledger: Location, to: Destination) -> int:
    """Send every message that is not yet confirmed, in order, and return how many."""
    return run_sync(publish_async(ledger, to))


async def publish_async(ledger: Location, to: Destination) -> int:
    receiver, sent = receiver_at(to), 0

    async def send_some() -> int:
        try:
            return await asyncio.to_thread(_send_page, ledger, receiver)
        except Unavailable as error:
            if error.retry_after > LONGEST_PAUSE_SECONDS:
                raise Refused(f"it asked for a pause of {error.retry_after:.0f} s") from None
            await asyncio.sleep(error.retry_after)
            raise

    count: int
    try:
        while count := await retrying(Unavailable)(send_some):
            sent += count
    except (Refused, Unavailable) as error:
        raise RunError(
            f"Publishing to {receiver.name} failed: {error}. The decisions stand, and their messages wait "
            "in the outbox for `seriatim ledger publish`."
        ) from None
    return sent


def _send_page(location: Location, receiver: Receiver) -> int:
    with open_ledger(location) as ledger, ledger.database.publishing():
        page = ledger.page(ledger.published(), MESSAGES_PER_SEND)
        if page:
            receiver.send([_message(entry) for entry in page])
            ledger.mark_published(page[-1].entry)
        return len(page)


def _message(entry: Entry) -> Message:
    fields = "entry", "recorded_at", "claim_id", "adjuster_id", "queue", "previous_adjuster_id", "rationale"
    return {"id": entry.hash} | {field: getattr(entry, field) for field in fields}
