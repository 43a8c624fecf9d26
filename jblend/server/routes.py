"""The HTTP routes. The names and docstrings of their functions are published in the OpenAPI document."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from threading import Event
from typing import Annotated, Any, TypeVar

from fastapi import Depends, FastAPI, Query, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.requests import Request as HTTPRequest
from starlette.types import ASGIApp

from jblend.errors import JblendError
from jblend.messages.request import Request
from jblend.server.api_error import SHUTTING_DOWN, APIError, field_named_by, from_validation_errors
from jblend.server.async_engine import AsyncEngine
from jblend.server.documents import DocumentService
from jblend.server.metrics import Metrics
from jblend.server.middleware import GuardMiddleware
from jblend.server.options import ServerOptions
from jblend.server.preprocessor import Preprocessor
from jblend.server.protocol import ChatBody, CompletionBody, DocumentsBody, NoQuery, PageQuery
from jblend.server.request_state import RequestState
from jblend.server.responses import ChatResponseWriter, CompletionResponseWriter, Json, ResponseWriter
from jblend.server.salt import Salt, refuse_body, with_salt

Body = TypeVar("Body", bound=DocumentsBody)
NO_BUFFERING_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # for proxies in front of a stream


class AnyTextConvertor(PathConvertor):
    """Matches the rest of a path. Starlette's `path` would read the id "a\\n" as "a"."""

    regex = "(?s:.+)"


register_url_convertor("any_text", AnyTextConvertor())


def build_app(
    async_engine: AsyncEngine,
    preprocessor: Preprocessor,
    document_service: DocumentService,
    options: ServerOptions,
    api_key: str | None,
) -> ASGIApp:
    """Return the FastAPI app with all its routes, wrapped in its middleware."""
    error_docs: Any = {status: {"description": "An error, in OpenAI's form."} for status in ("4XX", "5XX")}
    # FastAPI's pages of docs are off, since they would load scripts from other hosts.
    app = FastAPI(title="jblend", version=version("jblend"), docs_url=None, redoc_url=None, responses=error_docs)
    for error_class in (APIError, JblendError, RequestValidationError, HTTPException):
        app.add_exception_handler(error_class, _error_response)
    metrics = Metrics(async_engine)
    started_at = int(time.time())

    async def submit(
        make_requests: Callable[[Body, Event], list[Request]], body: Body, num_choices: int, stream: bool
    ) -> RequestState:
        """Admit a request, tokenize it in a thread, and add it to the engine. It is aborted when this task ends."""
        state = admit(num_choices, stream)
        abandoned = Event()
        _when_task_ends(abandoned.set)
        received_at = time.time()  # before any id is looked up
        requests = await asyncio.to_thread(make_requests, body, abandoned)
        async_engine.add_request(state, [replace(request, created_at=received_at) for request in requests])
        return state

    def admit(num_choices: int = 1, stream: bool = False) -> RequestState:
        """Take places in the queue until this task ends."""
        state = async_engine.admit(num_choices, stream)
        _when_task_ends(lambda: async_engine.abort(state))
        return state

    def model_card(name: str) -> Json:
        parent = None if name == options.name else options.name  # an adapter's is the base model
        extensions = {"parent": parent, "max_model_len": preprocessor.processor_for(name).limits.context}
        return {"id": name, "object": "model", "created": started_at, "owned_by": "jblend"} | extensions

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody, salt: Salt) -> Response:
        body = with_salt(body, salt)
        state = await submit(preprocessor.chat_requests, body, body.n, body.stream)
        writer = ChatResponseWriter(state, body, body.model or options.name, preprocessor.tokenizer)
        return await _respond(writer, body.stream)

    @app.post("/v1/completions")
    async def completions(body: CompletionBody, salt: Salt) -> Response:
        body = with_salt(body, salt)
        state = await submit(preprocessor.completion_requests, body, len(body.prompts) * body.n, body.stream)
        writer = CompletionResponseWriter(state, body, body.model or options.name, preprocessor.tokenizer)
        return await _respond(writer, body.stream)

    @app.post("/v1/documents")
    async def documents(body: DocumentsBody, salt: Salt) -> Json:
        """Encode documents ahead of the requests that will use them, and register those that have an id and a text."""
        body = with_salt(body, salt)
        registered: list[str] = []

        def post(body: DocumentsBody, abandoned: Event) -> list[Request]:
            posted = document_service.post(body, abandoned)
            registered.extend(posted.registered)
            return posted.requests

        # However many documents it has, it counts as one toward `max_requests`.
        state = await submit(post, body, num_choices=1, stream=False)
        async for _ in state.deltas():  # there are none: this only waits for the end
            pass
        return {
            "object": "documents",
            "model": body.model or options.name,
            "registered": registered,
            "chunks": len(state.usages),
            "tokens": sum(usage.prompt_tokens for usage in state.usages),
            "encoded": sum(usage.encoded for usage in state.usages),
        }

    @app.get("/v1/documents", dependencies=[Depends(refuse_body)])
    async def list_documents(query: Annotated[PageQuery, Query()], salt: Salt) -> Json:
        """List a page of the caller's documents."""
        admit()
        page = await asyncio.to_thread(document_service.page, salt or "", query.after, query.limit)
        data = [
            {"id": document.id, "object": "document", "chunks": document.chunks, "characters": document.characters}
            for document in page.documents
        ]
        return {"object": "list", "data": data, "has_more": page.has_more}

    @app.delete("/v1/documents/{id:any_text}", dependencies=[Depends(refuse_body)])
    async def delete_document(id: str, query: Annotated[NoQuery, Query()], salt: Salt) -> Json:
        """Delete one of the caller's documents, with its KV."""
        admit()
        await asyncio.to_thread(document_service.remove, id, salt or "")
        return {"id": id, "object": "document", "deleted": True}

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [model_card(name) for name in preprocessor.processors_by_model]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return model_card(name)

    @app.get("/health")
    async def health() -> Json:
        """Answer 503 if the engine has failed or hung, so that the server needs a restart."""
        failure = async_engine.failure
        if failure:
            raise APIError(503, failure)
        return {"status": "ok"}

    @app.get("/ready")
    async def ready() -> Json:
        """Answer 503 when `/health` does, and also during warm-up and shutdown."""
        await health()
        if async_engine.draining or not async_engine.warmed_up:
            raise APIError(503, SHUTTING_DOWN if async_engine.draining else "the server is warming up")
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return GuardMiddleware(app, api_key, options.max_body_bytes, metrics.count_response)


def _when_task_ends(callback: Callable[[], None]) -> None:
    task = asyncio.current_task()
    assert task is not None
    task.add_done_callback(lambda _: callback())


async def _respond(writer: ResponseWriter, stream: bool) -> Response:
    if stream:
        return StreamingResponse(writer.stream_events(), headers=NO_BUFFERING_HEADERS, media_type="text/event-stream")
    return Response(await writer.full_response(), media_type="application/json")


async def _error_response(request: HTTPRequest, error: Exception) -> Response:
    """Put an error from a route or from FastAPI in OpenAI's form. A `JblendError` is the client's fault, so a 400."""
    if isinstance(error, APIError):
        return error.to_response()
    if isinstance(error, RequestValidationError):
        return from_validation_errors(error.errors(), error.body).to_response()
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.scope['path'][:200]}: {error.detail}"
        response = APIError(error.status_code, message).to_response()
        response.headers.update(error.headers or {})
        return response
    return APIError(400, str(error), param=field_named_by(str(error))).to_response()
