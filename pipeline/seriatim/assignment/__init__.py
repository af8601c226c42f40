"""Claims given to adjusters: facts gathered concurrently, decisions made in one order, on a ledger."""

from seriatim.assignment.batch import Batch, assign, assign_async
from seriatim.assignment.claim import Claim
from seriatim.assignment.explanation import Explanation, explain, explain_async
from seriatim.assignment.ledger.entries import Entry, Head
from seriatim.assignment.ledger.store import LedgerBroken
from seriatim.assignment.outbox import JsonLines, Webhook, publish, publish_async
from seriatim.assignment.output import export
from seriatim.assignment.reassignment import reassign, reassign_async
from seriatim.assignment.replay import verify_ledger, verify_ledger_async
from seriatim.assignment.settings import Settings
from seriatim.assignment.sources.protocol import FactSource, Refused, Unavailable
from seriatim.assignment.sources.roster import Roster
from seriatim.assignment.sources.services import HttpServices
from seriatim.assignment.summary import Summary, summarize, summarize_async

__all__ = [
    "Batch",
    "Claim",
    "Entry",
    "Explanation",
    "FactSource",
    "Head",
    "HttpServices",
    "JsonLines",
    "LedgerBroken",
    "Refused",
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
