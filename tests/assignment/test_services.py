"""Facts over real HTTP, on loopback."""

import asyncio
import json
import selectors
import threading
from base64 import b64encode
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import httpx
import pytest

from assignment.support import (
    DAY,
    Remote,
    claim,
    claims,
    outcomes,
    rationales,
    roster,
    run,
    scripted,
    serving,
    shares,
)
from seriatim.assignment import HttpServices, Roster, Settings, Throttled, Unavailable, assign
from seriatim.assignment.example import ReferenceServer, write_example
from seriatim.assignment.guards import Guard
from seriatim.assignment.services import raise_for_status
from seriatim.errors import InputError
from seriatim.runtime.concurrency import ordered_map

TOKEN = "s3cret-token"
DOCUMENTED = {
    "/v1/skills": {"adjusters": [{"adjuster_id": "a", "skills": ["flood"], "authority": 5000}]},
    "/v1/workload": {"adjusters": [{"adjuster_id": "a", "open_claims": 3, "capacity": 9}]},
    "/v1/licenses": {"as_of": "2026-08-28", "licenses": [{"adjuster_id": "a", "state": "TX"}]},
}


def services(conflicts):
    """The documented replies, with `conflicts(content)` deciding how a sound screening is sent."""

    def answer(request, body):
        if request.path in DOCUMENTED:
            return 200, json.dumps(DOCUMENTED[request.path]).encode(), {}
        screening = {"claim_id": json.loads(body)["claim_id"], "clear": ["a"], "conflicted": []}
        return conflicts(json.dumps(screening).encode())

    return scripted(answer)


def test_the_reference_server_gives_the_decisions_of_its_files_under_the_cap(tmp_path):
    write_example(tmp_path, claims=120, adjusters=8)
    facts, rows = Roster.from_folder(tmp_path / "roster"), tmp_path / "claims.csv"
    with serving(ReferenceServer(facts, TOKEN, delay=0.01)) as server:
        source = HttpServices(server.url, TOKEN)
        served = assign(
            rows, source, tmp_path / "served.db", create_ledger=True, on=DAY, max_concurrency=8, timeout=30
        )
    assert served.decisions.equals(
        assign(rows, facts, tmp_path / "files.db", create_ledger=True, on=DAY).decisions
    )
    assert server.server_address[0] == "127.0.0.1"
    assert server.calls == 123
    assert 1 < server.most_in_flight <= 8
    assert TOKEN.encode() not in (tmp_path / "served.db").read_bytes()


def test_the_token_comes_from_the_environment_and_a_wrong_one_gets_nothing(ledger, monkeypatch):
    odd = "../skills?x=1#\u00e9 %2F"
    with serving(ReferenceServer(roster("a", "b", conflicts=[(odd, "a")]), TOKEN)) as server:
        monkeypatch.setenv("SERIATIM_SERVICE_TOKEN", "wrong")
        (rationale,) = rationales(run([claim(odd)], server.url, ledger))
        assert rationale.endswith("HTTP 401, check the token") and server.calls == 0
        monkeypatch.setenv("SERIATIM_SERVICE_TOKEN", TOKEN)
        assert outcomes(run([claim(odd)], server.url, ledger)) == {odd: "b"}


@pytest.mark.parametrize(
    ("send", "cause", "tries"),
    [
        (lambda sound: (200, sound[:-5], {"Content-Length": len(sound)}), "connection failed", 4),
        (lambda sound: (200, sound[:-1], {}), "not complete JSON", 1),
        (lambda sound: (200, b"", {}), "not complete JSON", 1),
        (lambda sound: (503, sound, {}), "HTTP 503", 4),
        (lambda sound: (404, sound, {}), "HTTP 404", 1),
        (lambda sound: (307, sound, {"Location": "/v1/skills"}), "HTTP 307", 1),
        (lambda sound: (206, sound, {}), "one page of several", 1),
        (lambda sound: (200, sound, {"Link": '</a>; rel="prev", </b>; rel="next"'}), "pages never end", 2),
        (lambda sound: (200, sound, {"Link": "</b?page=2>;REL=Next"}), "pages never end", 2),
        (lambda sound: (200, sound, {"Content-Range": "items 0-24/26"}), "one page", 1),
        (lambda sound: (200, sound, {"X-Next-Page": 2}), "pages never end", 2),
        (lambda sound: (200, sound[:-1] + b', "meta": {"hasMore": true}}', {}), "one page", 1),
        (lambda sound: (200, sound[:-1] + b', "total": 2}', {}), "one page", 1),
        (lambda sound: (429, sound, {"Retry-After": 3600}), "pause longer than the deadline", 1),
    ],
)
def test_a_broken_reply_fails_closed(send, cause, tries, ledger):
    calls = []
    with services(lambda sound: calls.append(sound) or send(sound)) as url:
        batch = run(claims(1), f"{url}/v1", ledger, timeout=30)
    assert shares(batch) == {"facts_unavailable": 1}
    assert cause in rationales(batch).pop()
    assert len(calls) == tries


def paged(sign):
    """Serve the adjusters a, b and c one to a page. `sign(page)` gives the keys and headers that lead on."""

    def answer(request, body):
        url, heard = httpx.URL(request.path), request.headers["Authorization"]
        assert heard == f"Bearer {TOKEN}"
        page = int(next(iter(url.params.values()), 0))
        row = {"adjuster_id": "abc"[page]}
        reply = {
            "/skills": {"adjusters": [row]},
            "/workload": {"adjusters": [row | {"open_claims": 0, "capacity": 1}]},
            "/licenses": {"as_of": None, "licenses": [row | {"state": "TX"}]},
            "/conflicts": {"clear": ["abc"[page]], "conflicted": []} | json.loads(body or "{}"),
        }[url.path]
        keys, headers = sign(page + 1) if page < 2 else ({"next": None}, {})
        asked.update(url.params)
        return 200, json.dumps(reply | keys).encode(), headers

    asked = {}
    return scripted(answer), asked


@pytest.mark.parametrize(
    ("sign", "parameter"),
    [
        (lambda page: ({}, {"Link": f'</next>; rel="last", <?p={page}>; rel="next"'}), "p"),
        (lambda page: ({"next": f"?p={page}", "total": 3}, {}), "p"),
        (lambda page: ({"_links": {"next": {"href": f"?p={page}"}}}, {}), "p"),
        (lambda page: ({"@odata.nextLink": f"?p={page}"}, {}), "p"),
        (lambda page: ({"meta": {"next_cursor": str(page)}, "has_more": True}, {}), "cursor"),
        (lambda page: ({"nextPageToken": str(page)}, {}), "pageToken"),
        (lambda page: ({}, {"X-Next-Page": page, "X-Total-Pages": 3}), "page"),
    ],
)
def test_every_page_of_a_reply_is_read(sign, parameter, ledger):
    server, asked = paged(sign)
    with server as url:
        batch = run(claims(3), HttpServices(url, TOKEN), ledger, timeout=30)
    assert shares(batch) == {"a": 1, "b": 1, "c": 1}
    assert list(asked) == [parameter]


def test_a_link_to_another_host_is_not_followed(ledger):
    heard = []
    with scripted(lambda request, body: heard.append(request) or (200, b"{}", {})) as other:
        server, _ = paged(lambda page: ({"next": f"{other}/skills?p={page}"}, {}))
        with server as url:
            (rationale,) = rationales(run(claims(1), HttpServices(url, TOKEN), ledger, timeout=30))
    assert "another host" in rationale and not heard


def test_a_service_of_its_own_gets_only_its_own_token(ledger, monkeypatch):
    heard = []

    def screen(request, body):
        heard.append((request.path, request.headers["Authorization"]))
        return (
            200,
            json.dumps(json.loads(body) | {"clear": ["a", "b", "c"], "conflicted": ["b"]}).encode(),
            {},
        )

    monkeypatch.setenv("SERIATIM_SERVICE_TOKEN", TOKEN)
    facts = roster("a", "b", "c", conflicts=[("D0000", "a")])
    with serving(ReferenceServer(facts, TOKEN)) as server, scripted(screen) as url:
        options = {"services": {"conflicts": f"{url}/v2/screen"}, "timeout": 30}
        assert shares(run(claims(1), server.url, ledger, **options)) == {"a": 1}
        monkeypatch.setenv("SERIATIM_CONFLICTS_TOKEN", "its-own")
        assert shares(run(claims(1, "D"), facts, ledger.with_name("other.db"), **options)) == {"c": 1}
    assert heard == [("/v2/screen", None), ("/v2/screen", "Bearer its-own")]


def test_an_expired_token_is_renewed_once_for_all_the_calls_in_flight(ledger, monkeypatch):
    issued = []

    def issue(request, body):
        issued.append((request.headers["Authorization"], body))
        return 200, json.dumps({"access_token": f"token-{len(issued)}", "token_type": "Bearer"}).encode(), {}

    with serving(ReferenceServer(roster("a"), "token-2")) as server, scripted(issue) as login:
        for name, value in {"TOKEN_URL": login, "CLIENT_ID": "me", "CLIENT_SECRET": "a:b"}.items():
            monkeypatch.setenv(f"SERIATIM_SERVICE_{name}", value)
        assert shares(run(claims(20), server.url, ledger, timeout=30)) == {"a": 20}
    assert issued == [(f"Basic {b64encode(b'me:a%3Ab').decode()}", b"grant_type=client_credentials")] * 2


def test_a_token_file_is_read_again_when_its_token_is_refused(ledger, tmp_path, monkeypatch):
    (file := tmp_path / "token").write_text("old\n")
    monkeypatch.setenv("SERIATIM_CONFLICTS_TOKEN_FILE", str(file))

    def screen(request, body):
        file.write_text("new\n")
        reply = json.dumps(json.loads(body) | {"clear": ["a"], "conflicted": []}).encode()
        return 200 if request.headers["Authorization"] == "Bearer new" else 401, reply, {}

    with scripted(screen) as url:
        assert shares(run(claims(1), roster("a"), ledger, services={"conflicts": url}, timeout=30)) == {
            "a": 1
        }


@pytest.mark.parametrize(
    ("extra", "outcome"),
    [
        ({"npn": "123", "issued_by": {"name": "TDI"}, "status": "Active", "revoked": False}, "a"),
        ({"expires": "2027-01-01", "expiry_notice_sent": True}, "a"),
        ({"expirationDate": "2020-01-01"}, "send it as expires"),
        ({"Expires": "2020-01-01"}, "send it as expires"),
        ({"status": "revoked"}, "status may withdraw a row"),
        ({"suspended": True}, "suspended may withdraw a row"),
    ],
)
def test_an_unknown_key_is_ignored_unless_it_would_change_a_decision(extra, outcome, ledger):
    reply = {"as_of": None, "status": "success", "licenses": [{"adjuster_id": "a", "state": "TX"} | extra]}
    ((_, owner, _, rationale),) = run(
        claims(1), Remote(roster("a"), licenses=lambda: reply), ledger
    ).decisions.rows()
    assert owner == outcome or (owner is None and outcome != "a" and outcome in rationale)


@pytest.mark.parametrize("retry_after", [0, 1])
@pytest.mark.parametrize(("rate", "burst"), [(10, 10), (10, 1), (1, 1), (100, 100)])
def test_a_rate_limited_service_leaves_no_claim_queued(rate, burst, retry_after, monkeypatch):
    """The service is a token bucket, and the event loop's clock skips every wait."""
    now, bucket, refilled, refusals = 0.0, burst, 0.0, 0

    class Skipping(selectors.DefaultSelector):
        def select(self, timeout=None):
            nonlocal now
            now += (timeout or 0) + 1e-6
            return super().select(0)

    async def service():
        nonlocal bucket, refilled, refusals
        bucket, refilled = min(bucket + (now - refilled) * rate, burst), now
        bucket -= (is_admitted := bucket >= 1)
        await asyncio.sleep(0.02)
        if not is_admitted:
            refusals += 1
            raise Throttled("HTTP 429", retry_after)
        return "answered"

    async def main():
        guard = Guard(asyncio.Semaphore(64), Settings(), patient=True)
        async with ordered_map(lambda _: guard.call(service), range(200), concurrency=64) as replies:
            return [reply async for reply in replies]

    with monkeypatch.context() as clock:
        clock.setattr("time.monotonic", lambda: now)
        with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(Skipping())) as runner:
            assert runner.run(main()) == ["answered"] * 200
    assert refusals < 100 and now < 1.5 * 200 / rate + 3


def test_a_hung_service_times_out(ledger):
    end = threading.Event()
    with services(lambda sound: end.wait() and (200, sound, {})) as url:
        batch = run(claims(2), f"{url}/v1/", ledger, timeout=0.2)
        end.set()
    assert shares(batch) == {"facts_unavailable": 2}
    assert all(rationale.endswith("timed out") for rationale in rationales(batch))


def test_nothing_calls_a_service_again_before_its_retry_after(ledger):
    ready, refused = threading.Event(), []

    def throttled(sound):
        if ready.is_set():
            return 200, sound, {}
        refused.append(sound)
        threading.Timer(0.5, ready.set).start()
        return 429, b"", {"Retry-After": 1}

    with services(throttled) as url:
        assert shares(run(claims(3), f"{url}/v1", ledger, max_concurrency=1)) == {"a": 3}
    assert len(refused) == 1


def test_retry_after_may_be_a_date():
    later = format_datetime(datetime.now(UTC) + timedelta(hours=10), usegmt=True)
    with pytest.raises(Unavailable) as failure:
        raise_for_status(httpx.Response(503, headers={"Retry-After": later}))
    assert round(failure.value.retry_after / 3600) == 10


@pytest.mark.parametrize(
    ("url", "token", "cause"),
    [
        ("http://claims.invalid", TOKEN, "unencrypted"),
        (f"https://me:{TOKEN}@claims.invalid", None, "Give a token"),
        (f"ftp://claims.invalid/{TOKEN}", None, "must be a URL"),
        ("https://claims.invalid", f"{TOKEN}\r\nX: 1", "printable"),
    ],
)
def test_an_unsafe_address_is_refused_before_any_call_and_not_quoted(url, token, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        HttpServices(url, token)
    assert TOKEN not in str(refusal.value)
