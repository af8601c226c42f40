"""Telling other systems. A message is sent after its entry is written, and again until it is confirmed."""

import asyncio
import contextlib
import json
import os
import re
import threading
from collections.abc import Collection
from os import PathLike
from pathlib import Path
from typing import IO, Any

from seriatim.assignment.ledger.database import Location
from seriatim.assignment.ledger.entries import Entry
from seriatim.assignment.ledger.store import open_ledger
from seriatim.assignment.sources.protocol import Refused, Unavailable
from seriatim.assignment.spelling import is_address
from seriatim.assignment.web import Endpoint
from seriatim.errors import InputError, RunError
from seriatim.io import storage
from seriatim.io.writing import Output
from seriatim.runtime.concurrency import retrying, run_sync

MESSAGES_PER_SEND = 500
WEBHOOK_SECONDS = 10
LONGEST_PAUSE_SECONDS = 60

Message = dict[str, Any]


class JsonLines:
    def __init__(self, path: str | PathLike[str]) -> None:
        if is_address(path):
            raise InputError("Messages go to a file, or to a URL like https://claims.example.com/path.")
        self.path, self.name = Path(storage.absolute(path)), str(path)
        self.check()

    def check(self, others: Collection[Location] = ()) -> None:
        """Raise InputError unless messages may be appended here. `others` are the command's other files."""
        if self.name == "-" or _is_stream(self.path):
            raise InputError(
                f"{self.name} is a pipe, a device or this command's own output, which cannot confirm that a "
                "message is stored. Publish to a file or a webhook."
            )
        Output(self.path, "file of messages", _starts_with_a_message, others).check()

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


def _starts_with_a_message(stream: IO[bytes]) -> bool:
    """A crash may have torn the first line anywhere."""
    opening, pattern = b'{"id": "', b"0" * 64 + b'", "entry":'
    if stream.read(len(opening)) != opening:
        return False
    rest = stream.readline(len(pattern)).rstrip(b"\n")
    return pattern.startswith(re.sub(rb"[0-9a-f]", b"0", rest[:64]) + rest[64:])


def _is_stream(path: Path) -> bool:
    with contextlib.suppress(OSError):
        status = path.stat()
        is_special = not (path.is_file() or path.is_dir())
        # Standard output may be redirected to a file, where printing would overwrite the messages.
        return is_special or any(os.path.samestat(status, os.fstat(stream)) for stream in (1, 2))
    return False


class Webhook:
    def __init__(self, url: str, token: str | None = None) -> None:
        self._endpoint = Endpoint(url, token, "webhook")
        self._sending = threading.Lock()  # a connection belongs to the event loop of one call
        self.name = f"the webhook on {self._endpoint.url.host}"  # the path of a webhook is often its secret

    def send(self, messages: list[Message]) -> None:
        with self._sending:
            run_sync(self._post({"messages": messages}))

    async def _post(self, body: dict[str, list[Message]]) -> None:
        endpoint = self._endpoint
        try:
            async with (
                contextlib.aclosing(endpoint),
                asyncio.timeout(WEBHOOK_SECONDS),
                endpoint.call("POST", endpoint.url, body),
            ):
                pass
        except TimeoutError:
            raise Unavailable("timed out") from None


Receiver = JsonLines | Webhook
Destination = Receiver | str | PathLike[str]


def receiver_at(to: Destination) -> Receiver:
    if isinstance(to, Receiver):
        return to
    if isinstance(to, str) and is_address(to):
        return Webhook(to, os.environ.get("SERIATIM_WEBHOOK_TOKEN"))
    return JsonLines(to)


def publish(ledger: Location, to: Destination) -> int:
    """Send every message that is not yet confirmed, in order, and return how many."""
    return run_sync(publish_async(ledger, to))


async def publish_async(ledger: Location, to: Destination) -> int:
    receiver, sent = receiver_at(to), 0
    if isinstance(receiver, JsonLines):
        receiver.check([ledger])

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
