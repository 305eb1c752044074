"""Makes an operation into a route."""

import asyncio
import inspect
import time
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import FastAPI, Header, Query, Request, Response

from agent_runtime.bus.producer import Producer
from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.envelope import Failure
from agent_runtime.core.cards import nearest
from agent_runtime.errors import InputError
from orchestrator.api.intake import fields_of
from orchestrator.api.operations.base import BODY, KEY, WAIT, File, Operation, Pending
from orchestrator.api.operations.messages import Outgoing, get_result

LONGEST_POLL_S = 0.2
_REFUSALS = {
    400: "The request makes no sense here.",
    401: "The token is missing or wrong.",
    403: "The Host or the Origin is not this server's.",
    404: "Nothing has that name.",
    405: "A name with a slash in it has led to another route.",
    409: "It conflicts with an earlier request.",
    411: "The body has no Content-Length.",
    413: "Past the limit on size.",
    422: "A field is missing or malformed.",
    429: "Past a rate limit, or the mailbox is full.",
    503: "Redis is not answering.",
}


class Refusal(Contract):
    error: Failure


def refusals() -> dict[int | str, dict[str, Any]]:
    return {code: {"model": Refusal, "description": text} for code, text in _REFUSALS.items()}


def add_route(app: FastAPI, producer: Producer, operation: Operation[Any]) -> None:
    is_lenient, waits = operation.body is Outgoing, WAIT in operation.parameters
    in_query = [name for name in operation.parameters if name not in (BODY, KEY) and not _is_in_path(operation, name)]

    async def endpoint(request: Request, **arguments: Any) -> Response:
        if unknown := [name for name in request.query_params if name not in in_query]:
            hint = nearest(unknown[0][:100], in_query) or f"; its query takes {', '.join(in_query) or 'nothing'}"
            raise InputError(f"{operation.name} has no query parameter `{unknown[0][:100]}`{hint}")
        if is_lenient:
            arguments[BODY] = Outgoing.model_construct().model_copy(update=fields_of(await request.body()))
        if arguments.get(KEY):  # A header holds only ASCII, so a client escapes the rest.
            arguments[KEY] = unquote(arguments[KEY])
        result = await asyncio.to_thread(operation.on_stack, producer, **arguments)
        if waits and isinstance(result, Pending):
            result = await _awaited(producer, result, arguments[WAIT])
        if isinstance(result, File):  # Never as a page: it holds submitted code, and this origin holds the token.
            disposition = f'attachment; filename="{result.name}"'
            headers = {"Content-Disposition": disposition, "X-Content-Type-Options": "nosniff"}
            return Response(result.text.encode(errors="replace"), headers=headers, media_type="text/plain")
        status = 202 if isinstance(result, Pending) else operation.status
        return Response(result.model_dump_json(), status, media_type="application/json")

    own = [_placed(operation, p) for p in operation.parameters.values() if not (is_lenient and p.name == BODY)]
    first = inspect.Parameter("request", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=Request)
    endpoint.__signature__ = inspect.Signature([first, *own])  # type: ignore[attr-defined]
    responses = refusals()
    if waits:
        responses[202] = {"model": Pending, "description": "Accepted, with no result yet."}
    answer: dict[str, Any] = {"response_model": operation.returns}
    if operation.returns is File:
        responses[200] = {"content": {"text/plain": {"schema": {"type": "string"}}}}
        answer = {"response_class": Response, "response_model": None}
    body = {"requestBody": {"content": {"application/json": {"schema": Outgoing.model_json_schema()}}}}
    app.add_api_route(
        operation.path,
        endpoint,
        methods=[operation.method],
        operation_id=operation.name,
        summary=operation.name,
        description=operation.summary,
        status_code=operation.status,
        responses=responses,
        openapi_extra=body if is_lenient else None,
        **answer,
    )


def _is_in_path(operation: Operation[Any], name: str) -> bool:
    return f"{{{name}}}" in operation.path


def _placed(operation: Operation[Any], parameter: inspect.Parameter) -> inspect.Parameter:
    if parameter.name == BODY or _is_in_path(operation, parameter.name):
        return parameter
    place = Header(alias="Idempotency-Key") if parameter.name == KEY else Query()
    rules = operation.takes.model_fields[parameter.name]
    place.description = rules.description
    return parameter.replace(annotation=Annotated[rules.annotation, place, *rules.metadata])


async def _awaited(producer: Producer, pending: Pending, wait_s: float) -> Any:
    """Polls for the result. The route does this, and not the operation, so that waiting holds no thread."""
    deadline, pause_s = time.monotonic() + wait_s, 0.002
    while isinstance(found := await asyncio.to_thread(get_result.function, producer, pending.id), Pending):
        if time.monotonic() >= deadline:
            break
        await asyncio.sleep(pause_s := min(2 * pause_s, LONGEST_POLL_S))
    return found
