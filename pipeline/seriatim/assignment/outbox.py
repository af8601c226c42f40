"""Publish decisions. A message is sent after its entry is written, and again until it is confirmed."""

import asyncio
import contextlib
import hashlib
import hmac
import json
import logging
import os
import re
import threading
import time
from base64 import b64decode, b64encode
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from seriatim.assignment.facts import Refused, Unavailable
from seriatim.assignment.ledger import Ledger, open_ledger
from seriatim.assignment.schema import REFUSED, Entry
from seriatim.assignment.services import Endpoint, Rejected, Token, token_from_environment
from seriatim.assignment.state import upgrade
from seriatim.display import count_of
from seriatim.errors import InputError, RunError
from seriatim.events import log_event
from seriatim.io.storage import Location, absolute, is_address
from seriatim.io.writing import Output
from seriatim.runtime.concurrency import retrying, run_sync

MESSAGES_PER_SEND = 500
WEBHOOK_SECONDS = 10
MAX_RETRY_AFTER_SECONDS = 60
MAX_REFUSALS_IN_A_ROW = 10  # a receiver that refuses this many is itself at fault
_TOO_LARGE = 413
_CONTENT_STATUSES = (400, 409, _TOO_LARGE, 422)  # these refuse what was sent, and not the sender


def publish(ledger: Location, to: "Receiver | Location", *, resend: bool = False) -> int:
    """Send every message that no receiver has confirmed yet, in order, and return how many were sent.

    Args:
        ledger: An SQLite file, or a `postgresql://` URL.
        to: A JSON lines file, or a webhook. For a URL, the token is read from `SERIATIM_WEBHOOK_TOKEN`, and
            the signing secret from `SERIATIM_WEBHOOK_SECRET`.
        resend: Whether to send the messages that were refused and set aside, instead.

    Raises:
        RunError: Sending failed, and the messages wait in the outbox. Or some were refused and set aside.

    Examples:
        >>> from seriatim.assignment import publish
        >>> [publish("assign-demo/ledger.db", "messages.jsonl") for attempt in range(2)]
        [600, 0]
    """
    return run_sync(publish_async(**locals()))


async def publish_async(ledger: Location, to: "Receiver | Location", *, resend: bool = False) -> int:
    """Do what `publish` does, as a coroutine."""
    receiver = as_receiver(to)
    if isinstance(receiver, JsonLines):
        receiver.check([ledger])
    delivery = _Delivery(ledger, receiver, resend)

    async def send_page() -> bool:
        try:
            return await asyncio.to_thread(delivery.send_page)
        except Unavailable as error:
            if error.retry_after > MAX_RETRY_AFTER_SECONDS:
                raise Refused(f"it asked for a pause of {error.retry_after:.0f} s") from None
            await asyncio.sleep(error.retry_after)
            raise

    try:
        while await retrying(Unavailable)(send_page):
            pass
    except (Refused, Unavailable) as error:
        raise RunError(
            f"Publishing to {receiver.name} failed: {error}. The decisions stand, and their messages wait "
            f"in the outbox for `seriatim ledger publish`.{delivery.describe_refusals()}"
        ) from None
    log_event("messages published", messages=delivery.sent, refused=delivery.refused)
    if delivery.refused:
        raise RunError(
            f"{count_of(delivery.sent, 'message')} went to {receiver.name}.{delivery.describe_refusals()}"
        )
    return delivery.sent


def refused_messages(ledger: Location) -> list[dict[str, Any]]:
    """Return the messages that a webhook refused and that wait to be sent again, each with its `cause`.

    Args:
        ledger: An SQLite file, or a `postgresql://` URL.

    Examples:
        >>> from seriatim.assignment import refused_messages
        >>> refused_messages("assign-demo/ledger.db")
        []
    """
    with open_ledger(ledger) as opened:
        return [entry.to_message() | {"cause": cause} for entry, cause in _set_aside(opened)]


class _Delivery:
    """A delivery sends pages of messages. It halves a page that is refused, until one message is to blame."""

    def __init__(self, location: Location, receiver: "Receiver", resend: bool) -> None:
        self._location, self._receiver, self._resend = location, receiver, resend
        self._size = self._largest = MESSAGES_PER_SEND
        self._through = self._refusals_in_a_row = self.sent = self.refused = 0
        self._cause = ""

    def send_page(self) -> bool:
        """Send a page, and only then advance the outbox, so that a crash can repeat it but not lose it."""
        with open_ledger(self._location) as ledger, ledger.publish_lock():
            if self._resend:
                page = [entry for entry, _ in _set_aside(ledger, self._through, self._size)]
            else:
                page = ledger.page(ledger.published_head(), self._size)
            if page and self._settle(ledger, page):
                self._through = page[-1].entry
                if not self._resend:
                    ledger.mark_published(self._through)
            return bool(page)

    def describe_refusals(self) -> str:
        return (
            f" It refused {count_of(self.refused, 'message')} ({self._cause}), now set aside: "
            "`seriatim ledger refused` lists them, and `seriatim ledger publish --resend` sends them again."
        ) * bool(self.refused)

    def _settle(self, ledger: Ledger, page: list[Entry]) -> bool:
        """Return whether the page was confirmed or set aside. If it was not, the next will be smaller."""
        try:
            self._receiver.send([entry.to_message() for entry in page])
        except Rejected as error:
            is_broken = self._refusals_in_a_row == MAX_REFUSALS_IN_A_ROW and not self._resend
            if error.status not in _CONTENT_STATUSES or is_broken:
                raise
            if len(page) > 1:
                self._size = len(page) // 2
                self._largest = self._size if error.status == _TOO_LARGE else self._largest
                return False
            self._cause, self._largest = str(error), MESSAGES_PER_SEND
            upgrade(ledger)
            ledger.insert(REFUSED, [(page[0].entry, self._cause)], replace=True)
            self.refused, self._refusals_in_a_row = self.refused + 1, self._refusals_in_a_row + 1
            log_event("message set aside", logging.WARNING, entry=page[0].entry, cause=self._cause)
            return True
        if self._resend:
            with ledger.transaction() as connection:
                connection.execute(REFUSED.delete().where(REFUSED.c.entry.in_([e.entry for e in page])))
        self.sent, self._refusals_in_a_row = self.sent + len(page), 0
        self._size = min(2 * self._size, self._largest)
        return True


def _set_aside(ledger: Ledger, after: int = 0, limit: int | None = None) -> Iterator[tuple[Entry, str]]:
    query = REFUSED.select().where(REFUSED.c.entry > after).order_by(REFUSED.c.entry).limit(limit)
    for row in ledger.rows(query) if ledger.format > 1 else ():
        if (entry := ledger.entry(row.entry)) is None:
            raise ledger.broken(f"entry {row.entry} was set aside, but is missing")
        yield entry, row.cause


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
    """This receiver posts `{"messages": [...]}` to a URL, and takes any 2xx status as confirmation.

    Args:
        url: Where to post.
        token: A bearer token, or a function that returns a fresh one.
        secret: The key with which each post is signed, as the Standard Webhooks specification describes.
    """

    def __init__(self, url: str, token: Token | None = None, secret: str | None = None) -> None:
        self._endpoint = Endpoint(url, token, "webhook")
        self._sending = threading.Lock()  # a connection belongs to the event loop of one call
        self.name = f"the webhook on {self._endpoint.url.host}"  # its path is often a secret
        self._key = (secret or "").strip().encode()
        if self._key.startswith(b"whsec_"):
            try:
                self._key = b64decode(self._key.removeprefix(b"whsec_") + b"==")
            except ValueError:
                self._key = b""
            if not self._key:
                raise InputError("A webhook secret that begins with whsec_ must go on in base64.")

    def send(self, messages: list[dict[str, Any]]) -> None:
        with self._sending:
            run_sync(self._post(json.dumps({"messages": messages}).encode()))

    async def _post(self, body: bytes) -> None:
        try:
            async with (
                contextlib.aclosing(self._endpoint),
                asyncio.timeout(WEBHOOK_SECONDS),
                self._endpoint.request(self._endpoint.url, body, self._signature(body)),
            ):
                pass
        except TimeoutError:
            raise Unavailable("timed out") from None

    def _signature(self, body: bytes) -> dict[str, str]:
        if not self._key:
            return {}
        id, now = f"msg_{hashlib.sha256(body).hexdigest()}", str(int(time.time()))
        digest = b64encode(hmac.digest(self._key, f"{id}.{now}.".encode() + body, "sha256")).decode()
        return {"webhook-id": id, "webhook-timestamp": now, "webhook-signature": f"v1,{digest}"}


Receiver = JsonLines | Webhook


def as_receiver(to: Receiver | Location) -> Receiver:
    if isinstance(to, Receiver):
        return to
    if isinstance(to, str) and is_address(to):
        return Webhook(to, token_from_environment("webhook"), os.environ.get("SERIATIM_WEBHOOK_SECRET"))
    return JsonLines(to)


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
