"""Run a server: bind, load, warm up, serve and drain. The main thread owns the engine, and HTTP has another."""

import gc
import ipaddress
import logging
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Thread

import uvicorn
from starlette.types import ASGIApp

from jblend.engine import Engine
from jblend.errors import JblendError
from jblend.selectors.named import selector_by_name
from jblend.server.async_engine import IDLE_POLL_SECONDS, AsyncEngine
from jblend.server.connection import Connection
from jblend.server.documents import DocumentService
from jblend.server.generation_config import read_generation_config
from jblend.server.middleware import CLIENT_TIMEOUT_SECONDS
from jblend.server.options import ServerOptions
from jblend.server.preprocessor import Preprocessor
from jblend.server.routes import build_app

log = logging.getLogger(__name__)
WARMUP_RATIO = 0.5  # at which every selector does all its work


class WarmupInterrupted(BaseException):
    """Raised by the signal handler to break out of warm-up, which does not look for a drain."""


def run_server(
    model: str, options: ServerOptions, host: str, port: int, api_key: str | None, on_listening: Callable[[str], None]
) -> None:
    """Serve until SIGTERM or SIGINT, drain, and flush the store. `on_listening` is given the URL before warm-up."""
    settings = options.engine_settings()
    with _bound_socket(host, port) as listener:  # first, so that a port in use is reported before the model loads
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            log.warning("anyone who can reach %s can use this server; give it an --api-key", address)
        generation_config = read_generation_config(options.generation_config, model, settings)
        engine = Engine.from_settings(model, settings)
        if engine.spans_hosts:
            raise JblendError("a server runs on one host, since the others would not see its requests")
        async_engine = AsyncEngine(engine, options.max_requests, settings.detect_documents)
        preprocessor = Preprocessor(engine.input_processor, options, generation_config)
        document_service = DocumentService(engine.registry, preprocessor, options, async_engine.forget_chunks)
        app = build_app(async_engine, preprocessor, document_service, options, api_key)

        def on_signal(number: int, frame: object) -> None:
            """Start the drain. A second signal cuts it short."""
            async_engine.drain(0 if async_engine.draining else options.drain_seconds)
            if not async_engine.warmed_up and not async_engine.closed:
                raise WarmupInterrupted

        with _http_thread(app, listener, async_engine.drain_timed_out), suppress(WarmupInterrupted):
            try:
                signal.signal(signal.SIGTERM, on_signal)
                signal.signal(signal.SIGINT, on_signal)
                on_listening(f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}")
                _warm_up_and_serve(engine, async_engine, options)
            finally:
                async_engine.close()
            while not async_engine.draining:  # the engine has failed, and /health says so until a supervisor acts
                time.sleep(IDLE_POLL_SECONDS)
        if async_engine.failure:
            raise JblendError(async_engine.failure)
        engine.flush()


def _warm_up_and_serve(engine: Engine, async_engine: AsyncEngine, options: ServerOptions) -> None:
    try:
        engine.input_processor.answer_forms.prepare()
        if options.warmup_selectors:
            engine.warmup([selector_by_name(name, WARMUP_RATIO) for name in options.warmup_selectors])
    except Exception as error:
        async_engine.mark_failed(error)
    else:
        gc.freeze()  # a full collection would otherwise walk all of JAX's objects, in the middle of an answer
        log.info("ready")
        async_engine.run_engine_loop()


@contextmanager
def _http_thread(app: ASGIApp, listener: socket.socket, timed_out: Callable[[], bool]) -> Iterator[None]:
    """Run uvicorn in a thread during the block. Then wait for clients to read their answers, until `timed_out()`."""
    config = uvicorn.Config(app, http=Connection, ws="none", lifespan="off", log_level="warning", access_log=False)
    server = uvicorn.Server(config)
    with _reporting_socket_errors(*listener.getsockname()[:2]):
        listener.listen(config.backlog)
    thread = Thread(target=server.run, args=([listener],), name="jblend-http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        while thread.is_alive():
            thread.join(timeout=1)
            server.force_exit = timed_out()


@contextmanager
def _bound_socket(host: str, port: int) -> Iterator[socket.socket]:
    """Yield a TCP socket that is bound, and does not listen yet."""
    with _reporting_socket_errors(host, port):
        # asyncio turns off Nagle's delay only for a socket that names its protocol.
        family, socket_type, protocol, _, address = socket.getaddrinfo(host, port, proto=socket.IPPROTO_TCP)[0]
    with socket.socket(family, socket_type, protocol) as listener:
        with _reporting_socket_errors(host, port):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a client that has stopped reading
                listener.setsockopt(protocol, socket.TCP_USER_TIMEOUT, CLIENT_TIMEOUT_SECONDS * 1000)
            listener.bind(address)
        yield listener


@contextmanager
def _reporting_socket_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise JblendError(f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}") from None
