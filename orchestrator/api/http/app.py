"""The HTTP application. Everything but `/healthz` and the page's own files needs the token."""

import contextlib
import time
from collections.abc import Callable, Collection
from typing import Annotated, Any

from fastapi import FastAPI, Header, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic_core import PydanticSerializationError
from starlette.exceptions import HTTPException

from agent_runtime.bus.connection import BusError
from agent_runtime.bus.producer import DEFAULTS, Producer
from agent_runtime.contracts.base import explain
from agent_runtime.errors import BusyError, ConflictError, FusewrightError, InputError, NotFoundError, TooLargeError
from agent_runtime.version import VERSION
from orchestrator.api.http.guard import HEALTH, Guard, refusal
from orchestrator.api.http.live import Live
from orchestrator.api.http.metrics import exposition
from orchestrator.api.http.routes import add_route, refusals
from orchestrator.api.operations import OPERATIONS
from orchestrator.api.operations.fleet import status
from orchestrator.views.report import DASHBOARD

PAGE_FILES = {"/": DASHBOARD / "index.html"} | {
    f"/{file.relative_to(DASHBOARD)}": file for file in DASHBOARD.rglob("*") if file.suffix in (".js", ".css", ".svg")
}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
STATUS_CODES = ((NotFoundError, 404), (ConflictError, 409), (TooLargeError, 413), (BusyError, 429), (InputError, 400))


def application(
    producer: Producer, token: str, is_listening: Callable[[], bool], hosts: Collection[str] = ()
) -> FastAPI:
    app = FastAPI(title="Fusewright", version=VERSION, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.add_middleware(Guard, token, PAGE_FILES, hosts, _rate_limit(producer))
    _explain_errors(app)
    for operation in OPERATIONS.values():
        add_route(app, producer, operation)
    live = Live(producer)

    @app.get("/api/events/stream", response_class=StreamingResponse, responses=refusals())
    def stream(last_event_id: Annotated[str | None, Header()] = None) -> StreamingResponse:
        """Server-sent events: `status` every second, `event` as each happens, and `fault` while Redis is down."""
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        return StreamingResponse(live.listen(last_event_id), headers=headers, media_type="text/event-stream")

    @app.get("/metrics", response_class=Response, responses=refusals())
    def metrics() -> Response:
        """For Prometheus."""
        return Response(exposition(status.function(producer)), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.head(HEALTH, include_in_schema=False)
    @app.get(HEALTH)
    def healthz() -> JSONResponse:
        """Whether a publication would be accepted now."""
        ready = is_listening() and producer.redis.ping()
        return JSONResponse({"ok": ready}, 200 if ready else 503)

    def page(request: Request) -> FileResponse:
        return FileResponse(PAGE_FILES[request.scope["path"]], headers=PAGE_HEADERS)

    for path in PAGE_FILES:
        app.get(path, include_in_schema=False)(page)
    _declare_the_token(app)
    return app


def _rate_limit(producer: Producer) -> Callable[[], int]:
    """Returns a cached reader of the limit. It runs on the event loop, so it seldom asks Redis, least when it fails."""
    limit, due = DEFAULTS.requests_per_minute, 0.0

    def current() -> int:
        nonlocal limit, due
        if time.monotonic() >= due:
            due = time.monotonic() + 60
            with contextlib.suppress(BusError):
                limit, due = producer.requests_per_minute(), time.monotonic() + 1
        return limit

    return current


def _declare_the_token(app: FastAPI) -> None:
    plain = app.openapi

    def with_security() -> dict[str, Any]:
        schema = plain()
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        schema["security"], schema["paths"][HEALTH]["get"]["security"] = [{"token": []}], []
        return schema

    app.openapi = with_security  # type: ignore[method-assign]


def _explain_errors(app: FastAPI) -> None:
    @app.exception_handler(FusewrightError)
    def refused(_: Request, error: FusewrightError) -> JSONResponse:
        status = next((code for kind, code in STATUS_CODES if isinstance(error, kind)), 503)
        return refusal(status, type(error).__name__, str(error))

    @app.exception_handler(RequestValidationError)
    def malformed(request: Request, error: RequestValidationError) -> JSONResponse:
        is_json = "json" in request.headers.get("content-type", "json")
        cause = explain(error).replace("body.", "") if is_json else "send the body as Content-Type: application/json"
        return refusal(422, "InputError", cause)

    @app.exception_handler(UnicodeEncodeError)
    @app.exception_handler(PydanticSerializationError)
    def unpaired(_: Request, error: Exception) -> JSONResponse:
        return refusal(400, "InputError", "the request holds text that is not Unicode, such as half a surrogate pair")

    @app.exception_handler(HTTPException)
    def unrouted(_: Request, error: HTTPException) -> JSONResponse:
        return refusal(error.status_code, "InputError", error.detail, dict(error.headers or {}))

    @app.exception_handler(BusError)
    def unreachable(_: Request, error: Exception) -> JSONResponse:
        return refusal(503, "UndecidedError", f"Redis is not answering: {error}")
