"""The ledger comes first, and a crash loses no message."""

import base64
import hmac
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from assignment.support import DAY, claims, outcomes, roster, run, scripted, tamper
from seriatim.assignment import (
    LedgerBroken,
    Webhook,
    assign,
    publish,
    refused_messages,
    summarize,
    verify_ledger,
)
from seriatim.assignment.example import write_example
from seriatim.errors import InputError, RunError

KILLED_ROUTER = """
import os, signal, sys
from seriatim.assignment import JsonLines, assign, lifecycle
from seriatim.assignment.ledger import Ledger

def die(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)

def append_and_die_in_the_second(ledger, entries, documents, append=Ledger.append):
    append(ledger, entries, documents)
    if entries[0].entry > 1:
        die()

lifecycle.COMMIT_CLAIMS, lifecycle.COMMIT_SECONDS = 20, 3600
exec(sys.argv[1])
assign("claims.csv", "roster", sys.argv[2], on=sys.argv[3], create_ledger=True, publish="messages.jsonl")
"""


def messages(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@pytest.mark.parametrize(
    ("crash", "recorded", "sent"),
    [
        ("Ledger.append = append_and_die_in_the_second", 20, 0),
        ("JsonLines.send = die", 50, 0),
        ("Ledger.mark_published = die", 50, 50),
    ],
    ids=["inside a transaction", "between ledger and publish", "before the receipt"],
)
def test_sigkill_loses_no_decision_and_no_message(crash, recorded, sent, any_ledger, tmp_path):
    write_example(tmp_path, claims=50, adjusters=5)
    inputs, file = (tmp_path / "claims.csv", tmp_path / "roster"), tmp_path / "messages.jsonl"
    killed = subprocess.run([sys.executable, "-c", KILLED_ROUTER, crash, any_ledger, str(DAY)], cwd=tmp_path)
    assert killed.returncode == -signal.SIGKILL
    assert (verify_ledger(any_ledger).entry, len(messages(file))) == (recorded, sent)

    resumed = assign(*inputs, any_ledger, on=DAY, publish=file)
    assert resumed.decisions.equals(
        assign(*inputs, tmp_path / "undisturbed.db", create_ledger=True, on=DAY).decisions
    )
    received = {message["id"]: message for message in messages(file)}.values()
    assert [message["entry"] for message in received] == list(range(1, 51))
    assert {m["claim_id"]: m["adjuster_id"] or m["queue"] for m in received} == outcomes(resumed)


def test_a_webhook_hears_only_what_is_recorded_and_gets_it_again_after_a_failure(ledger, monkeypatch):
    monkeypatch.setattr("seriatim.assignment.outbox.MESSAGES_PER_SEND", 2)
    statuses, heard = iter([200, 404, 503, 204]), []

    def receive(request, body):
        entries = [message["entry"] for message in json.loads(body)["messages"]]
        heard.append((entries, verify_ledger(ledger).entry, request.headers["Authorization"]))
        return next(statuses), b"", {}

    with scripted(receive) as url:
        webhook = Webhook(f"{url}/s3cret-path", "s3cret-token")
        with pytest.raises(RunError, match="HTTP 404") as failure:
            run(claims(3), roster("a"), ledger, publish=webhook)
        assert summarize(ledger).unpublished == 1
        assert [publish(ledger, webhook), publish(ledger, webhook)] == [1, 0]
    assert heard == [(entries, 3, "Bearer s3cret-token") for entries in ([1, 2], [3], [3], [3])]
    assert "s3cret" not in str(failure.value) and b"s3cret" not in ledger.read_bytes()


@pytest.mark.parametrize("secret", ["a-key", "whsec_YS1rZXk="])
def test_a_webhook_is_signed_over_its_id_time_and_body(secret, ledger, monkeypatch):
    heard = []
    monkeypatch.setenv("SERIATIM_WEBHOOK_SECRET", secret)
    with scripted(lambda request, body: heard.append((request.headers, body)) or (200, b"", {})) as url:
        run(claims(1), roster("a"), ledger, publish=url)
    ((headers, body),) = heard
    signed = b".".join([headers["webhook-id"].encode(), headers["webhook-timestamp"].encode(), body])
    assert (
        headers["webhook-signature"]
        == "v1," + base64.b64encode(hmac.digest(b"a-key", signed, "sha256")).decode()
    )


def test_pages_shrink_to_fit_and_a_refused_message_is_set_aside_until_it_is_sent_again(any_ledger, cli):
    accepted, unwanted = [], {7, 30}

    def receive(request, body):
        entries = [message["entry"] for message in json.loads(body)["messages"]]
        status = 413 if len(entries) > 8 else 422 if unwanted.intersection(entries) else 200
        accepted.extend(entries if status == 200 else ())
        return status, b"", {}

    run(claims(40), roster("a"), any_ledger)
    with scripted(receive) as url:
        status, _, said = cli("ledger publish", any_ledger, "--to", url)
        assert status == 1 and "38 messages went" in said and "refused 2 messages (HTTP 422)" in said
        assert accepted == [entry for entry in range(1, 41) if entry not in unwanted]
        assert publish(any_ledger, url) == 0
        assert "Entry 7, claim C0006: HTTP 422" in cli("ledger refused", any_ledger)[1]
        unwanted.remove(30)
        assert cli("ledger publish --resend", any_ledger, "--to", url)[0] == 1
    assert accepted[38:] == [30]
    assert [message["entry"] for message in refused_messages(any_ledger)] == [7]


def test_a_receiver_that_refuses_everything_does_not_have_the_whole_ledger_set_aside(ledger):
    with scripted(lambda *call: (400, b"", {})) as url, pytest.raises(RunError, match="wait in the outbox"):
        run(claims(40), roster("a"), ledger, publish=url)
    assert (len(refused_messages(ledger)), summarize(ledger).unpublished) == (10, 30)


def test_two_publishers_send_each_message_once_and_in_order(any_ledger, tmp_path, monkeypatch):
    monkeypatch.setattr("seriatim.assignment.outbox.MESSAGES_PER_SEND", 10)
    run(claims(80), roster("a"), any_ledger)
    with ThreadPoolExecutor() as threads:
        assert sum(threads.map(publish, [any_ledger] * 2, [tmp_path / "messages"] * 2)) == 80
    assert [message["entry"] for message in messages(tmp_path / "messages")] == list(range(1, 81))


def test_a_torn_line_does_not_spoil_the_next(ledger, tmp_path):
    file = tmp_path / "messages"
    file.write_text('{"id": "3f')
    run(claims(1), roster("a"), ledger, publish=file)
    torn, whole = file.read_text().splitlines()
    assert (torn, json.loads(whole)["claim_id"]) == ('{"id": "3f', "C0000")


def test_messages_are_not_appended_to_some_other_file(ledger):
    run(claims(1), roster("a"), ledger)
    with pytest.raises(InputError, match="did not write it"):
        publish(ledger, ledger)


def test_a_published_entry_that_was_cut_off_is_missed(ledger, tmp_path):
    run(claims(3), roster("a"), ledger, publish=tmp_path / "messages")
    tamper(ledger, "DELETE FROM seriatim_entries WHERE entry = 3")
    for use in lambda: verify_ledger(ledger), lambda: run(claims(5), roster("a"), ledger):
        with pytest.raises(LedgerBroken, match="entry 3 was published"):
            use()
