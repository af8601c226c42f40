"""The HTTP service: in this process, and as two real processes that are killed while they share a ledger."""

import asyncio
import contextlib
import json
import logging
import os
import random
import signal
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from assignment.support import DAY, SERIATIM, adjuster, claim, eventually, roster, scripted, write_roster
from seriatim.assignment import AsyncRouter, verify_ledger
from seriatim.assignment.server import MAX_BODY_BYTES, create_app

TOKEN = "s3cret-token"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def facts():
    licenses = [{"adjuster_id": id, "state": state} for id, state in [("a", "TX"), ("b", "TX"), ("b", "LA")]]
    return roster(adjuster("a"), adjuster("b", 1), licenses=licenses, conflicts=[("barred", "a")])


@pytest.fixture
def call(facts, ledger):
    """Sends a request to a service in this process."""
    router = AsyncRouter(facts, ledger, create_ledger=True, on=DAY)
    client = httpx.AsyncClient(
        transport=httpx.ASGITransport(create_app(router, TOKEN)), base_url="http://127.0.0.1"
    )
    with asyncio.Runner() as runner:
        runner.run(router.__aenter__())
        yield lambda method, path, json=None, **more: runner.run(
            client.request(method, path, json=json, **{"headers": BEARER} | more)
        )
        runner.run(router.__aexit__())


@pytest.mark.parametrize("id", ["C-1", "TX/2026 07/close", "é?#%2F"])
def test_a_claims_whole_life(id, call):
    def step(method, action, body=None):
        answer = call(method, f"/claims/{quote(id, safe='')}{action}", body).raise_for_status().json()
        assert answer["claim_id"] == id
        return answer["adjuster_id"] or answer["queue"]

    first = call("POST", "/claims", claim(id))
    assert (first.status_code, first.json()["adjuster_id"], first.json()["queue"]) == (200, "a", None)
    assert call("POST", "/claims", claim(id)).json() == first.json()
    assert step("PATCH", "", {"loss_state": "LA", "by": "desk", "reason": "moved"}) == "b"
    assert [step("POST", action) for action in ("/close", "/close", "/reopen")] == ["closed", "closed", "b"]
    assert step("PATCH", "", {"loss_state": "TX"}) == "b"
    assert step("POST", "/reassign", {"adjuster_id": "a", "by": "lead", "reason": "asked"}) == "a"
    assert step("POST", "/withdraw", {"reason": "a duplicate"}) == "withdrawn"
    actions = [entry["action"] for entry in call("GET", f"/claims/{quote(id, safe='')}").json()["history"]]
    assert actions == ["assign", "amend", "close", "reopen", "amend", "reassign", "withdraw"]


def test_importing_reviewing_rerouting_and_clearing(call):
    signed = {"by": "lead", "reason": "checked"}
    assert call("POST", "/import", claim("barred", adjuster_id="a")).json()["adjuster_id"] == "a"
    assert [row["problem"] for row in call("GET", "/review").json()] == ["conflict of interest"]
    assert [row["adjuster_id"] for row in call("POST", "/reroute", signed).json()] == ["b"]
    cleared = call("POST", "/claims/barred/clear-conflict", signed | {"adjuster_id": "a"})
    assert (cleared.json()["entry"], call("GET", "/summary").json()["owned"]) == (3, 1)


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "named"),
    [
        ("POST", "/claims", {"claim_id": "2", "reported_at": "2026-09-01"}, 422, "loss_state"),
        ("POST", "/claims", claim("2", estimate=-1), 422, "estimate"),
        ("POST", "/claims", claim("2", reported_at="2030-01-01"), 422, "reported_at"),
        ("POST", "/claims", claim("2", amount=5), 422, "amount"),
        ("POST", "/claims", [claim("2")], 422, "body"),
        ("POST", "/claims", b'{"claim_id": "\\ud800"}', 422, "body"),
        ("POST", "/claims", b"[" * 50_000, 422, "body"),
        ("POST", "/claims", b"\xff", 422, "body"),
        ("POST", "/claims", claim("1", severity=2), 409, "severity"),
        ("PATCH", "/claims/1", {"severity": "high"}, 422, "severity"),
        ("PATCH", "/claims/2", {"severity": 1}, 404, "no claim 2"),
        ("POST", "/claims/%00/close", None, 404, "no claim"),
        ("POST", "/claims/1/close", {"by": " "}, 422, "by"),
        ("POST", "/claims/1/reassign", {"adjuster_id": "b", "by": "lead"}, 422, "reason"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_request_names_its_fault_and_records_nothing(method, path, body, status, named, call):
    call("POST", "/claims", claim("1"))
    refused = call(method, path, **{"content" if isinstance(body, bytes) else "json": body})
    assert (refused.status_code, named in refused.json()["detail"]) == (status, True)
    assert list(refused.json()["fields"]) == [named] * (status == 422)
    assert call("GET", "/health").json() == {"status": "ok", "problems": {}, "entry": 1, "on": str(DAY)}


def test_a_large_body_is_refused_whether_or_not_it_gives_its_length(call):
    sent = []

    async def endless():
        while True:
            sent.append(1024)
            yield b" " * 1024

    for content in b" " * (MAX_BODY_BYTES + 1), endless():
        assert call("POST", "/claims", content=content).status_code == 413
    assert sum(sent) == MAX_BODY_BYTES + 1024


def test_every_path_is_described_and_needs_the_token(call):
    described = call("GET", "/openapi.json").json()["paths"]
    body = described["/claims"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert body["required"] == ["claim_id", "loss_state", "reported_at"]
    assert all(
        operation["security"] for operations in described.values() for operation in operations.values()
    )
    requests = [(method, path) for path, methods in described.items() for method in methods]
    for method, path in [*requests, ("GET", "/openapi.json"), ("GET", "/nowhere")]:
        for headers in {}, {"Authorization": "Bearer wrong"}, {"Authorization": TOKEN}:
            assert call(method, path, claim("1"), headers=headers).status_code == 401


def test_audit_lines_and_metrics_hold_ids_and_nothing_that_was_typed(call, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("seriatim"), "propagate", True)
    with caplog.at_level(logging.INFO, "seriatim"):
        call("POST", "/claims?note=Jane", claim("1", insured="Jane", loss_state="PR"))
        call("PATCH", "/claims/1", {"severity": 2, "by": "Jane", "reason": "Jane rang"})
        call("POST", "/claims", claim("2", severity="Jane"))
        call("GET", "/Jane", headers={"Authorization": "Bearer Jane"})
    lines = [vars(record) for record in caplog.records if record.name == "seriatim"]
    assert [(line["route"], line["status"], line.get("entry")) for line in lines] == [
        ("POST /claims", 200, 1),
        ("PATCH /claims/{claim_id}", 200, 2),
        ("POST /claims", 422, None),
        ("other", 401, None),
    ]
    text = call("GET", "/metrics").text
    assert not any(secret in f"{lines}{text}" for secret in ("Jane", TOKEN))
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert samples["seriatim_requests_total", "POST /claims", "422"] == 1
    assert samples["seriatim_queued_claims", "no_eligible_adjuster"] == 1


def test_the_command_needs_a_token_and_a_ledger(cli, tmp_path, monkeypatch):
    write_roster(tmp_path / "roster")
    monkeypatch.delenv("SERIATIM_API_TOKEN", raising=False)
    command = "serve --roster roster --ledger ledger.db --port 0 --quiet"
    status, _, said = cli(command, "--create-ledger")
    assert status == 2 and "SERIATIM_API_TOKEN" in said
    monkeypatch.setenv("SERIATIM_API_TOKEN", TOKEN)
    status, _, said = cli(command)
    assert status == 2 and "--create-ledger" in said and not (tmp_path / "ledger.db").exists()


class Service:
    """A `seriatim serve` process, which appends what it logs to `log`."""

    def __init__(self, folder, ledger, log):
        self.arguments = ["--roster", folder, "--ledger", ledger, "--create-ledger", "--on", str(DAY)]
        self.log = log
        self.start()

    def start(self):
        environment = os.environ | {"SERIATIM_API_TOKEN": TOKEN}
        with self.log.open("ab") as log:
            command = [*SERIATIM, "serve", *self.arguments, "--port", "0"]
            self.process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log)
        with self.process.stdout:
            self.url = self.process.stdout.readline().decode().strip()
        assert self.url.startswith("http://127.0.0.1:"), self.log.read_text()

    def close(self):
        self.process.kill()
        self.process.wait()


def test_sigterm_lets_a_request_finish(ledger, tmp_path):
    folder = write_roster(tmp_path / "roster")

    def screen(request, body):
        service.process.send_signal(signal.SIGTERM)
        time.sleep(0.5)
        return 200, b'{"claim_id": "1", "clear": ["a"], "conflicted": []}', {}

    with scripted(screen) as url:
        (folder / "settings.toml").write_text(f'timeout = 30\nservices.conflicts = "{url}"')
        with contextlib.closing(service := Service(folder, ledger, tmp_path / "log")):
            headers = BEARER | {"X-Forwarded-For": "Jane"}
            answer = httpx.post(
                f"{service.url}/claims", json=claim("1"), headers=headers, timeout=60, trust_env=False
            )
            assert (answer.json()["adjuster_id"], service.process.wait(60)) == ("a", 0)
    lines = map(json.loads, service.log.read_text().splitlines())
    events = [(line["event"], line.get("client")) for line in lines]
    assert events == [("request", "127.0.0.1"), ("service stopped", None)]


@pytest.mark.parametrize("seed", json.loads(os.environ.get("SERIATIM_TEST_SEEDS", "[19]")))
def test_two_services_lose_double_and_overfill_nothing_through_kills_and_failures(seed, postgres, tmp_path):
    import psycopg

    dice, capacity, staff = random.Random(seed), 15, ["a", "b"]
    ids = [f"C{number:03}" for number in range(90)]
    barred = {id: dice.choice([*staff, None, None]) for id in ids}
    failures = {id: dice.choice([0, 0, 0, 1, 4, 6]) for id in ids}  # four in a row use up a look-up's tries
    closing = set(dice.sample(ids, 45))
    # Each claim is sent twice in quick succession, to either service. A kill follows some of the answers.
    sends = [(id, dice.randrange(2)) for id in ids for _ in range(2)]
    kills = {number: dice.randrange(2) for number in dice.sample(range(10, len(sends) - 10), 3)}
    acknowledged, interruptions, killing = [], [], threading.Lock()

    def screen(request, body):
        id = json.loads(body)["claim_id"]
        failures[id] -= 1
        if failures[id] >= 0:
            return [(503, b"", {}), (200, b"{", {"Content-Length": 9})][failures[id] % 2]
        conflicted = [who for who in staff if who == barred[id]]
        return 200, json.dumps({"claim_id": id, "clear": staff, "conflicted": conflicted}).encode(), {}

    def post(which, path, body=None):
        """Send a request until a service answers it, as a claims system would."""
        for attempt in range(5000):
            try:
                answer = client.post(services[(which + attempt) % 2].url + path, json=body)
                return acknowledged.append(answer.raise_for_status().json())
            except httpx.TransportError:
                interruptions.append(path)
                time.sleep(0.02)
        raise AssertionError("no service answers")

    def send(number):
        id, which = sends[number]
        post(which, "/claims", claim(id))
        if number in kills:
            with killing:
                services[kills[number]].close()
                services[kills[number]].start()
        if id in closing:
            post(1 - which, f"/claims/{id}/close")

    def entries():
        with psycopg.connect(postgres) as database:
            return database.execute(
                "SELECT entry, claim_id, adjuster_id, queue FROM seriatim_entries ORDER BY entry"
            ).fetchall()

    def is_drained():
        """No claim lacks facts, or waits while an adjuster who may take it has room."""
        latest = {id: (owner, queue) for _, id, owner, queue in entries()}
        load = Counter(owner for owner, _ in latest.values())
        waiting = [id for id, (_, queue) in latest.items() if queue not in (None, "closed")]
        return all(load[who] == capacity for id in waiting for who in staff if who != barred[id])

    folder = write_roster(tmp_path / "roster", capacity)
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(scripted(screen))
        (folder / "settings.toml").write_text(
            f'retry_wait = 0.01\ntimeout = 30\nservices.conflicts = "{url}"'
        )
        services = [
            stack.enter_context(contextlib.closing(Service(folder, postgres, tmp_path / n))) for n in "12"
        ]
        client = stack.enter_context(httpx.Client(headers=BEARER, timeout=60, trust_env=False))
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(send, range(len(sends))))
        eventually(is_drained, pause=0.25)

    recorded, owners = entries(), {}
    assert {(a["entry"], a["claim_id"], a["adjuster_id"], a["queue"]) for a in acknowledged} <= set(recorded)
    assert {id for _, id, _, _ in recorded} == set(ids)
    assert sorted(id for _, id, _, queue in recorded if queue == "closed") == sorted(closing)
    assert max(Counter(id for _, id, owner, _ in recorded if owner).values()) == 1
    for _, id, owner, _ in recorded:
        owners[id] = owner
        assert owner is None or (owner != barred[id] and Counter(owners.values())[owner] <= capacity)
    assert interruptions and {"facts_unavailable", "at_capacity"} <= {queue for *_, queue in recorded}
    assert verify_ledger(postgres).entry == len(recorded)
