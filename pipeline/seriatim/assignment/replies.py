"""Read a service's reply: find its next page, join the pages, and validate the whole.

An unknown key is ignored, unless ignoring it would switch a rule off or take one page for the whole.
"""

import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import httpx
from pydantic import ValidationError
from pydantic_core import from_json

from seriatim.assignment.facts import Fact, Refused
from seriatim.io.faults import validation_problems
from seriatim.io.headers import column_name, comparable_name, near_miss

_Model = TypeVar("_Model", bound=Fact)
Document = Mapping[str, Any]

_ROW_KEYS = ("adjusters", "licenses", "clear", "conflicted")
# These patterns match the paths of keys and the names of headers, both in snake case.
_NEXT_LINK = r"(^|_)next(_page)?(_(url|uri|link|href))?$"
_NEXT_CURSOR = r"(^|_)next_(page|page_token|cursor|token|offset)$"
_HAS_MORE = r"(^|_)(has_(more|next(_page)?)|continuation(_token)?|(is_)?truncated|next(_page)?(_id|_key)?)$"
_PAGE_COUNT = r"(^|_)(total_pages|page_count)$"
_ROW_COUNT = r"^((x|meta|page|paging|pagination)_)?total(_(count|items|results|records|elements))?$"

# In a row that lacks one of these keys, an unknown key that matches was probably meant for it.
_OTHER_NAMES = {
    "starts": r"^(start|effective|begin)|^valid_from$",
    "expires": r"^expir|^(valid_)?(ends?|until|through|to)(_(date|on|at))?$",
    "ends": r"^(end|until|through|to|return)(_|$)",
    "catastrophe": r"catastroph|disaster|^(cat|event)(_(id|code|name))?$",
    "authority": r"authority",
    "leave": r"^(leaves|absences|time_off)$",
}
_STANDING = r"^((license|licence|adjuster|employment)_)?(status|standing)$|^(is_)?(active|valid|available)$"
_GOOD_STANDING = ("true", "1", "ok", "a", "active", "available", "current", "employed", "valid")
_WITHDRAWAL = r"^(is_)?(revoked|suspended|cancell?ed|terminated|expired|inactive|on_leave)(_(at|on))?$"


class MorePages(NamedTuple):
    """A look-up returns this in place of a reply that goes on, so that each page is guarded as one call."""

    fetch: Callable[[], Awaitable[Any]]


def parse(text: bytes | bytearray | str) -> Document:
    try:
        document = from_json(text)
    except ValueError:
        raise Refused("bad reply (not complete JSON)") from None
    if not isinstance(document, dict):
        raise Refused("bad reply (not a JSON object)")
    return document


def next_page(url: httpx.URL, response: httpx.Response, pages: Sequence[Document]) -> httpx.URL | None:
    """Return the URL of the page that follows `pages`, or None if they are the whole reply."""
    signs = [*_scalars(pages[-1]), *_scalars(response.headers)]
    links = re.findall(
        r"""(?i)<([^>]*)>[^<]*\brel\s*=\s*["']?[\w ]*\bnext\b""", response.headers.get("Link", "")
    )
    links += [
        text for key, text in signs if re.search(_NEXT_LINK, column_name(key)) and re.search("[/?]", text)
    ]
    if links:
        try:
            following = url.join(links[0])
        except httpx.InvalidURL:
            raise Refused("the link to its next page is not a URL") from None
        if (following.scheme, following.netloc) != (url.scheme, url.netloc):
            raise Refused("its next page is on another host, which must not get the token or the claim")
        return following
    for key, text in signs:
        if re.search(_NEXT_CURSOR, column_name(key)):
            name = re.split(r"(?i)next[-_. ]?", key)[-1]  # nextPageToken is sent back as pageToken
            return url.copy_set_param(name[0].lower() + name[1:], text)

    rows = sum(len(page[key]) for page in pages for key in _ROW_KEYS if isinstance(page.get(key), list))
    if total := re.search(r"/(\d+)$", response.headers.get("Content-Range", "")):
        signs.append(("total", total[1]))
    is_partial = response.status_code == httpx.codes.PARTIAL_CONTENT and len(pages) == 1 and not total
    for key, text in signs:
        name, count = column_name(key), int(text[:18]) if text.isdecimal() else 0
        is_partial |= bool(
            re.search(_HAS_MORE, name)
            or (re.search(_PAGE_COUNT, name) and count > len(pages))
            or (re.search(_ROW_COUNT, name) and count > rows)
        )
    if is_partial:
        raise Refused("the reply is one page of several, with no link to the next")
    return None


def join_pages(pages: Sequence[Document]) -> Document:
    whole = dict(pages[0])
    if any(page.get(key) != whole.get(key) for page in pages for key in ("claim_id", "as_of")):
        raise Refused("bad reply (its pages differ in claim_id or as_of)")
    for key in _ROW_KEYS:
        if any(key in page for page in pages):
            parts = [page.get(key) for page in pages]
            is_sound = all(isinstance(part, list) for part in parts)
            whole[key] = [row for part in parts for row in part or ()] if is_sound else None
    return whole


def validate(reply: Any, model: type[_Model]) -> _Model:
    """Return a reply as its model, or raise Refused with a cause that quotes none of its values."""
    if isinstance(reply, bytes | str):
        reply = parse(reply)
    try:
        return model.model_validate(reply)
    except ValidationError as error:
        unknown = [each for each in error.errors(include_url=False) if each["type"] == "extra_forbidden"]
    try:
        result = model.model_validate(reply, extra="ignore")
    except ValidationError as error:
        raise Refused(f"bad reply ({validation_problems(error, model, show_values=False)[0]})") from None

    checked = set()
    for detail in unknown:
        (*path, key), value, row = detail["loc"], detail["input"], result
        if not path or value is None:
            continue
        for step in path:
            row = row[step] if isinstance(step, int) else getattr(row, step)  # type: ignore[index]
        absent = frozenset(type(row).model_fields.keys() - row.model_fields_set)
        if (case := (key, absent, str(value).lower() in _GOOD_STANDING, bool(value))) not in checked:
            checked.add(case)
            _require_harmless(column_name(key), *case[1:])
    return result


def _require_harmless(key: str, absent: frozenset[str], is_good: bool, is_set: bool) -> None:
    spellings = {comparable_name(name): name for name in absent}
    if meant := spellings.get(comparable_name(key)) or near_miss(key, absent, synonyms=_OTHER_NAMES):
        raise Refused(f"bad reply ({key[:60]} would be ignored; send it as {meant})")
    if (re.search(_STANDING, key) and not is_good) or (re.search(_WITHDRAWAL, key) and is_set):
        raise Refused(f"bad reply ({key} may withdraw a row, but would be ignored; leave such rows out)")


def _scalars(document: Document, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the path and the text of each value outside the lists, unless it is blank, zero or false."""
    for key, value in document.items():
        if isinstance(value, dict):
            yield from _scalars(value, f"{prefix}{key}.")
        elif not isinstance(value, list) and str(value).lower() not in ("", "0", "none", "null", "false"):
            yield prefix + key, str(value)
