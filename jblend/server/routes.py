"""The routes."""

import asyncio
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, TypeVar

from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from jblend.errors import JblendError
from jblend.messages.request import Request
from jblend.server.bodies import ChatBody, CompletionBody, DocumentsBody, invalid
from jblend.server.gate import Gate
from jblend.server.jobs import Job
from jblend.server.metrics import Metrics
from jblend.server.options import Options
from jblend.server.reading import Reader
from jblend.server.refusal import STOPPING, Refusal
from jblend.server.replies import ChatReply, CompletionReply, Json, Reply
from jblend.server.worker import Worker

Body = TypeVar("Body", bound=DocumentsBody)


def application(worker: Worker, reader: Reader, options: Options, key: str | None) -> ASGIApp:
    refused: Any = {status: {"description": "An error, in OpenAI's form."} for status in ("4XX", "5XX")}
    # FastAPI's pages of docs would load scripts from other hosts.
    app = FastAPI(title="jblend", version=version("jblend"), docs_url=None, redoc_url=None, responses=refused)
    metrics, started = Metrics(worker), int(time.time())
    for kind in (Refusal, JblendError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refuse)

    async def begin(read: Callable[[Body], list[Request]], body: Body, size: int, streams: bool) -> Job:
        """The job does not outlive this request's task. Tokenizing holds up neither the engine nor other clients."""
        job, task = worker.admit(size, streams), asyncio.current_task()
        assert task is not None
        task.add_done_callback(lambda _: worker.cancel(job))
        worker.start(job, await asyncio.to_thread(read, body))
        return job

    def card(name: str) -> Json:
        parent = None if name == options.name else options.name
        extra = {"parent": parent, "max_model_len": reader.model(name).limits.context}
        return {"id": name, "object": "model", "created": started, "owned_by": "jblend"} | extra

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        job = await begin(reader.chat, body, body.n, body.stream)
        return await _respond(job, ChatReply(job, body, body.model or options.name, reader.tokenizer))

    @app.post("/v1/completions")
    async def completions(body: CompletionBody) -> Response:
        job = await begin(reader.completions, body, len(body.prompts) * body.n, body.stream)
        return await _respond(job, CompletionReply(job, body, body.model or options.name, reader.tokenizer))

    @app.post("/v1/documents")
    async def documents(body: DocumentsBody) -> Json:
        """Encode documents ahead of the requests that will use them."""
        job = await begin(reader.documents, body, 1, False)
        async for _ in job.deltas():
            pass
        return {
            "object": "documents",
            "model": body.model or options.name,
            "chunks": len(job.usages),
            "tokens": sum(each.prompt_tokens for each in job.usages),
            "encoded": sum(each.encoded for each in job.usages),
        }

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": list(map(card, reader.models))}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return card(name)

    @app.get("/health")
    async def health() -> Json:
        if failure := worker.failure:
            raise Refusal(503, failure)
        return {"status": "ok"}

    @app.get("/ready")
    async def ready() -> Json:
        if worker.failure or worker.draining or not worker.warm:
            raise Refusal(503, worker.failure or (STOPPING if worker.draining else "the server is warming up"))
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return Gate(app, key, options.max_body_bytes, metrics.count)


async def _respond(job: Job, reply: Reply) -> Response:
    if job.streams:
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(reply.events(), headers=unbuffered, media_type="text/event-stream")
    deltas = [each async for each in job.deltas()]
    return Response(await reply.whole(deltas), media_type="application/json")


async def _refuse(request: Any, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return invalid(error.errors(), error.body).response
    if isinstance(error, HTTPException):
        response = Refusal(
            error.status_code, f"{request.method} {request.scope['path'][:200]}: {error.detail}"
        ).response
        response.headers.update(error.headers or {})
        return response
    return (error if isinstance(error, Refusal) else Refusal(400, str(error))).response
