"""The HTTP API and the status page. Everything but `/healthz` and the page's own files needs the token."""

import asyncio
import hmac
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Generic, Literal, TypeVar

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from starlette.exceptions import HTTPException

from agent_runtime.bus.connection import BusError
from agent_runtime.bus.post import Post
from agent_runtime.contracts.base import Contract, explain
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.messages import MAX_MESSAGE_BYTES, Cancelled, DeadLetter
from agent_runtime.errors import BusyError, FusewrightError, InputError, NotFoundError, TooLargeError
from agent_runtime.version import VERSION
from orchestrator.fleet.spec import Deployment, Replicas
from orchestrator.fleet.status import ReplicaStatus, Status, fleet_status
from orchestrator.fleet.store import FleetStore
from orchestrator.intake import address_label, envelope_of, fields_of, route
from orchestrator.run_store import RunStore, RunSummary

Item = TypeVar("Item")
PAGE_FILES = {"/": "index.html", "/page.js": "page.js", "/page.css": "page.css"}
STATUS_CODES = ((NotFoundError, 404), (TooLargeError, 413), (BusyError, 429), (InputError, 400))
Offset = Annotated[int, Query(ge=0, le=10**9)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Wait = Annotated[float, Query(ge=0, le=60, description="seconds to wait for the result")]


class Page(Contract, Generic[Item]):
    items: list[Item]
    total: int


class Affected(Contract):
    names: list[str]


class Pending(Contract):
    """Accepted, with no result yet."""

    id: str


class RunDetail(Contract):
    summary: RunSummary
    trace: list[Envelope]


def _error(status: int, kind: str, message: str) -> JSONResponse:
    return JSONResponse({"error": {"kind": kind, "message": message.encode(errors="replace").decode()}}, status)


def application(post: Post, token: str, is_listening: Callable[[], bool]) -> FastAPI:
    app = FastAPI(title="Fusewright", version=VERSION, docs_url=None, redoc_url=None)
    _guard(app, token)
    _fleet_routes(app, FleetStore(post))
    _message_routes(app, post)

    @app.get("/healthz")
    def healthz() -> JSONResponse:
        """Whether a publication would be accepted now."""
        ready = is_listening() and post.redis.ping()
        return JSONResponse({"ok": ready}, 200 if ready else 503)

    def page(request: Request) -> FileResponse:
        file = Path(__file__).with_name("dashboard") / PAGE_FILES[request.url.path]
        return FileResponse(file, headers={"Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'"})

    for path in PAGE_FILES:
        app.get(path, include_in_schema=False)(page)
    return app


def _guard(app: FastAPI, token: str) -> None:
    @app.middleware("http")
    async def check(request: Request, proceed: Callable[[Request], Awaitable[Response]]) -> Response:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        known = scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), token.encode())
        if not known and request.scope["path"] not in (*PAGE_FILES, "/healthz"):
            return _error(
                401, "InputError", "the token is missing or wrong; use the login link, or set FUSEWRIGHT_TOKEN"
            )
        if "transfer-encoding" in request.headers:
            return _error(411, "InputError", "a request's body needs a Content-Length")
        if int(request.headers.get("content-length", 0)) > MAX_MESSAGE_BYTES:
            return _error(413, "TooLargeError", f"the limit on a request is {MAX_MESSAGE_BYTES:,} bytes")
        return await proceed(request)

    @app.exception_handler(FusewrightError)
    def refused(_: Request, error: FusewrightError) -> JSONResponse:
        status = next((code for kind, code in STATUS_CODES if isinstance(error, kind)), 503)
        return _error(status, type(error).__name__, str(error))

    @app.exception_handler(RequestValidationError)
    def malformed(request: Request, error: RequestValidationError) -> JSONResponse:
        is_json = "json" in request.headers.get("content-type", "json")
        cause = explain(error).replace("body.", "") if is_json else "send the body as Content-Type: application/json"
        return _error(422, "InputError", cause)

    @app.exception_handler(HTTPException)
    def unrouted(_: Request, error: HTTPException) -> JSONResponse:
        return _error(error.status_code, "InputError", error.detail)

    @app.exception_handler(BusError)
    def unreachable(_: Request, error: Exception) -> JSONResponse:
        return _error(503, "UndecidedError", f"Redis is not answering: {error}")


def _fleet_routes(app: FastAPI, fleet: FleetStore) -> None:
    @app.get("/api/status")
    def status() -> Status:
        return fleet_status(fleet)

    @app.get("/api/agents")
    def agents(offset: Offset = 0, limit: Limit = 1000) -> Page[ReplicaStatus]:
        found = fleet_status(fleet).agents
        return Page(items=list(found[offset : offset + limit]), total=len(found))

    @app.post("/api/agents/{name}/{action}")
    def control(name: str, action: Literal["start", "stop", "restart"]) -> Affected:
        """`name` is a replica, a deployment, a team or a pool."""
        return Affected(names={"start": fleet.start, "stop": fleet.stop, "restart": fleet.restart}[action](name))

    @app.post("/api/deployments", status_code=201)
    def create(deployment: Deployment) -> Deployment:
        fleet.create(deployment)
        return deployment

    @app.post("/api/deployments/{name}/scale")
    def scale(name: str, replicas: Replicas) -> Deployment:
        return fleet.scale(name, replicas)

    @app.delete("/api/deployments/{name}")
    def delete(name: str) -> Affected:
        return Affected(names=fleet.delete(name))


def _message_routes(app: FastAPI, post: Post) -> None:
    runs = RunStore(post)

    @app.post("/api/v1/agents/{name}/messages")
    async def send(name: str, request: Request, response: Response, wait_s: Wait = 30) -> Envelope | Pending:
        """The body is read like a publication on `agent.<name>.in`: an envelope, `{"message": ...}` or plain text."""
        fields = fields_of(await request.body())
        message = envelope_of(fields, address_label(fields, name))
        if isinstance(routed := await asyncio.to_thread(route, post, message), Envelope):
            return routed
        await asyncio.to_thread(post.send, routed)
        return await result(message.id, response, wait_s)

    @app.get("/api/messages/{message_id}")
    async def result(message_id: str, response: Response, wait_s: Wait = 0) -> Envelope | Pending:
        deadline, pause_s = time.monotonic() + wait_s, 0.002
        while not (reply := await asyncio.to_thread(post.result, message_id)):
            if not await asyncio.to_thread(post.was_accepted, message_id):
                raise NotFoundError(f"no message has the id {message_id}; results are kept for a limited time")
            if time.monotonic() >= deadline:
                response.status_code = 202
                return Pending(id=message_id)
            await asyncio.sleep(pause_s := min(2 * pause_s, 0.2))
        return reply

    @app.post("/api/messages/{message_id}/cancel")
    def cancel(message_id: str) -> Cancelled:
        return Cancelled(id=message_id, cancelled=post.cancel(message_id))

    @app.get("/api/runs")
    def list_runs(offset: Offset = 0, limit: Limit = 50) -> Page[RunSummary]:
        items, total = runs.newest(offset, limit)
        return Page(items=items, total=total)

    @app.get("/api/runs/{run_id}")
    def show_run(run_id: str) -> RunDetail:
        return RunDetail(summary=runs.summary(run_id), trace=runs.trace(run_id))

    @app.get("/api/dead-letters")
    def dead_letters(offset: Offset = 0, limit: Limit = 50) -> Page[DeadLetter]:
        found = post.dead_letters()
        return Page(items=found[offset : offset + limit], total=len(found))

    @app.post("/api/dead-letters/{message_id}/replay", status_code=202)
    def replay(message_id: str) -> Pending:
        return Pending(id=post.replay(message_id).id)
