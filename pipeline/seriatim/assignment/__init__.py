"""Claim assignment: look facts up concurrently, decide in one fixed order, and record on a ledger.

To follow a claim from its file to the ledger and the outbox, start at `assign_async` in batch.py.
"""

from seriatim.assignment.audit import (
    Candidate,
    Explanation,
    explain,
    explain_async,
    verify_ledger,
    verify_ledger_async,
)
from seriatim.assignment.batch import Batch, assign, assign_async
from seriatim.assignment.facts import Claim, FactSource, Refused, Reply, Unavailable
from seriatim.assignment.ledger import LedgerBroken
from seriatim.assignment.outbox import JsonLines, Webhook, publish, publish_async
from seriatim.assignment.reassignment import reassign, reassign_async
from seriatim.assignment.roster import Roster
from seriatim.assignment.schema import Entry, Head
from seriatim.assignment.services import HttpServices
from seriatim.assignment.settings import Exemption, Settings
from seriatim.assignment.summary import Queue, Summary, export, summarize, summarize_async

__all__ = [
    "Batch",
    "Candidate",
    "Claim",
    "Entry",
    "Exemption",
    "Explanation",
    "FactSource",
    "Head",
    "HttpServices",
    "JsonLines",
    "LedgerBroken",
    "Queue",
    "Refused",
    "Reply",
    "Roster",
    "Settings",
    "Summary",
    "Unavailable",
    "Webhook",
    "assign",
    "assign_async",
    "explain",
    "explain_async",
    "export",
    "publish",
    "publish_async",
    "reassign",
    "reassign_async",
    "summarize",
    "summarize_async",
    "verify_ledger",
    "verify_ledger_async",
]
