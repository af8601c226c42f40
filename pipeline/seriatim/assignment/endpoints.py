"""The service's endpoints. Each reads a JSON body, calls one method of the router, and returns its result."""

from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import from_json

from seriatim.assignment.committer import ClaimConflict, UnknownClaim
from seriatim.assignment.intake import MAX_TEXT_LENGTH
from seriatim.assignment.notices import ClaimFields, InvalidClaim
from seriatim.assignment.retries import audit_fields
from seriatim.assignment.router import AsyncRouter
from seriatim.assignment.schema import Entry
from seriatim.errors import InputError

_STATUSES = {UnknownClaim: 404, ClaimConflict: 409, InputError: 422}
_Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH, pattern=r"^[^\x00]*[^\s\x00][^\x00]*$")]


class Answer(BaseModel):
    """The ledger entry that stands for a claim. Exactly one of `adjuster_id` and `queue` is filled."""

    claim_id: str
    adjuster_id: str | None
    queue: str | None
    rationale: str
    action: str
    previous_adjuster_id: str | None
    entry: int
    recorded_at: str


class History(Answer):
    history: list[Answer]


class Problem(BaseModel):
    """Why a request was refused. `fields` gives the problem with each field that is at fault."""

    detail: str
    fields: dict[str, str]


class Note(BaseModel, coerce_numbers_to_str=True):
    """Who acts on a claim, and why."""

    by: _Text | None = None
    reason: _Text | None = None


class Signature(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    by: _Text
    reason: _Text


class Clearance(Signature):
    adjuster_id: _Text


class Move(Clearance):
    replaces: _Text | None = None


class Book(Signature):
    adjuster_id: _Text | None = None


class Owner(Note):
    adjuster_id: _Text


def refusal(status: int, detail: str, fields: Mapping[str, str] = {}) -> JSONResponse:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
    return JSONResponse({"detail": detail, "fields": dict(fields)}, status, headers)


async def answer_error(request: Request, error: Exception) -> JSONResponse:
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 503)
    request.state.audit["error"] = str(error) if status == 503 else type(error).__name__
    return refusal(status, str(error), getattr(error, "fields", {}))


def _takes(*models: type[BaseModel], required: bool = True) -> dict[str, Any]:
    """Describe a body that has the fields of these models, for OpenAPI."""
    schemas = [model.model_json_schema() for model in models]
    schema = {
        "type": "object",
        "properties": {name: field for each in schemas for name, field in each["properties"].items()},
        "required": [name for each in schemas for name in each.get("required", ()) if required],
    }
    return {
        "requestBody": {
            "required": bool(schema["required"]),
            "content": {"application/json": {"schema": schema}},
        }
    }


async def _body(request: Request) -> dict[str, Any]:
    """Return the body as JSON, whatever its Content-Type says. An empty one has no fields."""
    try:
        body = from_json((await request.body()).decode("utf-8-sig").strip() or "{}")
    except ValueError as error:
        raise InvalidClaim({"body": f"is not JSON in UTF-8 ({error})"}) from None
    if not isinstance(body, dict):
        raise InvalidClaim({"body": "must be one JSON object"})
    return body


def _read(model: type[BaseModel], body: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return model.model_validate(body).model_dump()
    except ValidationError as error:
        problems = {str(each["loc"][0])[:60]: each["msg"] for each in error.errors()}
        raise InvalidClaim(
            {name: "must not be blank" if "pattern" in text else text for name, text in problems.items()}
        ) from None


def _without(model: type[BaseModel], body: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in body.items() if name not in model.model_fields}


def _router(request: Request) -> AsyncRouter:
    router: AsyncRouter = request.app.state.router
    return router


def _answer(request: Request, entry: Entry) -> Answer:
    request.state.audit.update(audit_fields(entry))
    return Answer.model_validate(entry, from_attributes=True)


# The server checks the token. This dependency only puts it in the OpenAPI description.
api = APIRouter(
    dependencies=[Depends(HTTPBearer(auto_error=False))],
    responses={"4XX": {"model": Problem}, 503: {"model": Problem}},
)
# An id may hold a slash. Every POST under it ends in an action and no GET does, so no path has two readings.
_CLAIM = "/claims/{claim_id:path}"


@api.post("/claims", openapi_extra=_takes(ClaimFields))
async def submit(request: Request) -> Answer:
    """Give a claim an adjuster or a queue. A claim that is sent again gets the entry that stands for it."""
    return _answer(request, await _router(request).submit(await _body(request)))


@api.get(_CLAIM)
async def history(claim_id: str, request: Request) -> History:
    """Return a claim's present owner or queue, and all its entries."""
    answers = [_answer(request, entry) for entry in await _router(request).history(claim_id)]
    return History(**dict(answers[-1]), history=answers)


@api.patch(_CLAIM, openapi_extra=_takes(ClaimFields, Note, required=False))
async def amend(claim_id: str, request: Request) -> Answer:
    """Change some of a claim's fields. Its owner is checked again, and it is rerouted if need be."""
    body = await _body(request)
    return _answer(request, await _router(request).amend(claim_id, _without(Note, body), **_read(Note, body)))


@api.post(f"{_CLAIM}/close", openapi_extra=_takes(Note))
async def close(claim_id: str, request: Request) -> Answer:
    """Close a claim, which frees its owner's capacity."""
    return _answer(request, await _router(request).close(claim_id, **_read(Note, await _body(request))))


@api.post(f"{_CLAIM}/withdraw", openapi_extra=_takes(Note))
async def withdraw(claim_id: str, request: Request) -> Answer:
    """Withdraw a claim that should not have been sent."""
    return _answer(request, await _router(request).withdraw(claim_id, **_read(Note, await _body(request))))


@api.post(f"{_CLAIM}/reopen", openapi_extra=_takes(Note))
async def reopen(claim_id: str, request: Request) -> Answer:
    """Reopen a claim that was closed or withdrawn."""
    return _answer(request, await _router(request).reopen(claim_id, **_read(Note, await _body(request))))


@api.post(f"{_CLAIM}/reassign", openapi_extra=_takes(Move))
async def reassign(claim_id: str, request: Request) -> Answer:
    """Move a claim by hand. Licence and conflict rules still hold."""
    return _answer(request, await _router(request).reassign(claim_id, **_read(Move, await _body(request))))


@api.post(f"{_CLAIM}/clear-conflict", openapi_extra=_takes(Clearance))
async def clear_conflict(claim_id: str, request: Request) -> Answer:
    """Record that an adjuster's conflict on a claim is false."""
    clearance = _read(Clearance, await _body(request))
    return _answer(request, await _router(request).clear_conflict(claim_id, **clearance))


@api.post("/import", openapi_extra=_takes(ClaimFields, Owner))
async def import_owner(request: Request) -> Answer:
    """Record a claim with the owner that it already has."""
    body = await _body(request)
    return _answer(request, await _router(request).import_owner(_without(Owner, body), **_read(Owner, body)))


@api.get("/review")
async def review(request: Request, adjuster_id: str | None = None) -> list[dict[str, Any]]:
    """List the open claims whose owner has left, lost a licence or become conflicted."""
    return (await _router(request).review(adjuster_id)).to_dicts()


@api.post("/reroute", openapi_extra=_takes(Book))
async def reroute(request: Request) -> list[dict[str, Any]]:
    """Reroute the claims that a review lists or, given `adjuster_id`, that adjuster's whole book."""
    moves = await _router(request).reroute(**_read(Book, await _body(request)))
    request.state.audit["claims"] = moves.height
    return moves.to_dicts()


@api.get("/summary")
async def summary(request: Request) -> dict[str, Any]:
    """Return the ledger's queues, shortfalls and load."""
    return (await _router(request).summary()).to_dict()
