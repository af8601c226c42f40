"""Facts over real HTTP, on loopback."""

import json
import threading
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import httpx
import pytest

from assignment.support import (
    DAY,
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
from seriatim.assignment import HttpServices, Roster, Unavailable, assign
from seriatim.assignment.example import ReferenceServer, write_example
from seriatim.assignment.services import raise_for_status
from seriatim.errors import InputError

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
        (lambda sound: (200, sound, {"Link": '</a>; rel="prev", </b>; rel="next"'}), "one page", 1),
        (lambda sound: (200, sound, {"Link": "</b?page=2>;REL=Next"}), "one page", 1),
        (lambda sound: (200, sound, {"Content-Range": "items 0-24/26"}), "one page", 1),
        (lambda sound: (200, sound, {"X-Next-Page": 2}), "one page", 1),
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


def test_a_paged_roster_is_not_taken_for_the_whole(ledger):
    def first_page(request, body):
        if request.path not in DOCUMENTED:
            return 200, b'{"claim_id": "C0000", "clear": ["a"], "conflicted": []}', {}
        return 200, json.dumps(DOCUMENTED[request.path]).encode(), headers if "skills" in request.path else {}

    with scripted(first_page) as url:
        headers = {"Link": '</v1/skills?page=2>; rel="next"'}
        assert shares(run(claims(1), f"{url}/v1", ledger)) == {"facts_unavailable": 1}
        headers = {"Link": '</next>; rel="last"', "X-Total-Pages": 1, "Content-Range": "items 0-0/1"}
        assert shares(run(claims(1), f"{url}/v1", ledger)) == {"a": 1}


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
