"""Publish decisions. A message is sent after its entry is written, and again until it is confirmed."""

import asyncio
import contextlib
import json
import os
import re
import threading
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any

from seriatim.assignment.facts import Refused, Unavailable
from seriatim.assignment.ledger import open_ledger
from seriatim.assignment.services import Endpoint
from seriatim.errors import InputError, RunError
from seriatim.events import log_event
from seriatim.io.storage import Location, absolute, is_address
from seriatim.io.writing import Output
from seriatim.runtime.concurrency import retrying, run_sync

MESSAGES_PER_SEND = 500
WEBHOOK_SECONDS = 10
MAX_RETRY_AFTER_SECONDS = 60


def publish(ledger: Location, to: "Receiver | Location") -> int:
    """Send every message that no receiver has confirmed yet, in order, and return how many were sent.

    Args:
        ledger: An SQLite file, or a `postgresql://` URL.
        to: A JSON lines file, or a webhook. For a URL, the token is read from `SERIATIM_WEBHOOK_TOKEN`.

    Raises:
        RunError: Sending failed. The messages wait in the outbox for the next call.

    Examples:
        >>> from seriatim.assignment import publish
        >>> [publish("assign-demo/ledger.db", "messages.jsonl") for attempt in range(2)]
        [600, 0]
    """
    return run_sync(publish_async(ledger, to))


async def publish_async(ledger: Location, to: "Receiver | Location") -> int:
    """Do what `publish` does, as a coroutine."""
    receiver, sent = as_receiver(to), 0
    if isinstance(receiver, JsonLines):
        receiver.check([ledger])

    async def send_page() -> int:
        try:
            return await asyncio.to_thread(_send_page, ledger, receiver)
        except Unavailable as error:
            if error.retry_after > MAX_RETRY_AFTER_SECONDS:
                raise Refused(f"it asked for a pause of {error.retry_after:.0f} s") from None
            await asyncio.sleep(error.retry_after)
            raise

    count: int
    try:
        while count := await retrying(Unavailable)(send_page):
            sent += count
    except (Refused, Unavailable) as error:
        raise RunError(
            f"Publishing to {receiver.name} failed: {error}. The decisions stand, and their messages wait "
            "in the outbox for `seriatim ledger publish`."
        ) from None
    log_event("messages published", messages=sent)
    return sent


class JsonLines:
    """This receiver appends each message to a file as a line of JSON, and confirms it by a flush to disk."""

    def __init__(self, path: Location) -> None:
        if is_address(path):
            raise InputError("Messages go to a file, or to a URL like https://claims.example.com/path.")
        self.path, self.name = Path(absolute(path)), str(path)
        self.check()

    def check(self, other_files: Collection[Location] = ()) -> None:
        """Raise InputError unless messages may be appended here, by a command that uses `other_files` too."""
        if self.name == "-" or _is_stream(self.path):
            raise InputError(
                f"{self.name} is a pipe, a device or this command's own output, which cannot confirm that a "
                "message is stored. Publish to a file or a webhook."
            )
        Output(self.path, "file of messages", _starts_with_message, other_files).check()

    def send(self, messages: list[dict[str, Any]]) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                if file.read(1) not in (b"", b"\n"):  # a crash cut the last line short, and it is sent again
                    file.write(b"\n")
                file.write("".join(json.dumps(message) + "\n" for message in messages).encode())
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise Refused(error.strerror) from None


class Webhook:
    """This receiver posts `{"messages": [...]}` to a URL, and takes any 2xx status as confirmation."""

    def __init__(self, url: str, token: str | None = None) -> None:
        self._endpoint = Endpoint(url, token, "webhook")
        self._sending = threading.Lock()  # a connection belongs to the event loop of one call
        self.name = f"the webhook on {self._endpoint.url.host}"  # its path is often a secret

    def send(self, messages: list[dict[str, Any]]) -> None:
        with self._sending:
            run_sync(self._post({"messages": messages}))

    async def _post(self, body: dict[str, Any]) -> None:
        try:
            async with (
                contextlib.aclosing(self._endpoint),
                asyncio.timeout(WEBHOOK_SECONDS),
                self._endpoint.request(self._endpoint.url, json.dumps(body).encode()),
            ):
                pass
        except TimeoutError:
            raise Unavailable("timed out") from None


Receiver = JsonLines | Webhook


def as_receiver(to: Receiver | Location) -> Receiver:
    if isinstance(to, Receiver):
        return to
    if isinstance(to, str) and is_address(to):
        return Webhook(to, os.environ.get("SERIATIM_WEBHOOK_TOKEN"))
    return JsonLines(to)


def _send_page(location: Location, receiver: Receiver) -> int:
    """Send the next entries, and only then advance the outbox, so a crash can repeat but not lose them."""
    with open_ledger(location) as ledger, ledger.publish_lock():
        if page := ledger.page(ledger.published_head(), MESSAGES_PER_SEND):
            receiver.send([entry.to_message() for entry in page])
            ledger.mark_published(page[-1].entry)
        return len(page)


def _starts_with_message(stream: IO[bytes]) -> bool:
    """Return whether a file begins as a message does. A crash may have cut its first line anywhere."""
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
