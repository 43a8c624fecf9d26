"""A server's life: bind, load, warm up, serve and drain. The main thread owns the engine, and HTTP has another."""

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
from jblend.engine.startup import start
from jblend.errors import JblendError
from jblend.selectors.named import selector_by_name
from jblend.server.gate import PATIENCE
from jblend.server.options import Options
from jblend.server.reading import Reader
from jblend.server.routes import application
from jblend.server.worker import Worker

log = logging.getLogger(__name__)


class Interrupted(BaseException):
    """A signal, during warm-up."""


def serve(model: str, options: Options, host: str, port: int, key: str | None, announce: Callable[[str], None]) -> None:
    """Returns once a signal has drained it. `announce` is given the URL as soon as it listens."""
    settings = options.settings
    with _bound(host, port) as listener:  # before the model takes its time
        address, port = listener.getsockname()[:2]
        if key is None and not ipaddress.ip_address(address).is_loopback:
            log.warning("anyone who can reach %s can use this server; give it an --api-key", address)
        (processor,), loop, *_ = start(model, settings)
        if loop.spans_hosts:
            raise JblendError("a server runs on one host, since the others would not see its requests")
        engine = Engine(processor, loop)
        worker = Worker(loop, lambda: engine.stats, options.max_requests)
        app = application(worker, Reader(processor, options), options, key)
        signals: list[int] = []

        def stop(number: int, _: object) -> None:
            """A second signal does not wait."""
            worker.drain(0 if signals else options.drain_seconds)
            signals.append(number)
            if not worker.warm and not worker.closed:
                raise Interrupted

        with _listening(app, listener, lambda: worker.overdue), suppress(Interrupted):
            try:
                for number in (signal.SIGTERM, signal.SIGINT):
                    signal.signal(number, stop)
                announce(f"http://{f'[{address}]' if ':' in address else address}:{port}")
                _work(engine, worker, options)
            finally:
                worker.close()
            while not signals:  # the engine has failed, and /health says so until a supervisor acts
                time.sleep(0.1)
        if worker.failure:
            raise JblendError(worker.failure)
        engine.flush()


def _work(engine: Engine, worker: Worker, options: Options) -> None:
    try:
        if options.warmup:  # at a ratio that makes each selector do all its work
            engine.warmup([selector_by_name(each, 0.5) for each in options.warmup])
    except Exception as error:
        worker.fail(error)
    else:
        gc.freeze()  # a full collection would otherwise walk all of JAX's objects, in the middle of an answer
        log.info("ready")
        worker.run()


@contextmanager
def _listening(app: ASGIApp, listener: socket.socket, overdue: Callable[[], bool]) -> Iterator[None]:
    """At its end it waits for clients to read their answers, until that is overdue."""
    # httptools would drop the body of a request that offers HTTP/2, as Java's client does.
    config = uvicorn.Config(app, http="h11", ws="none", lifespan="off", log_level="warning", access_log=False)
    server = uvicorn.Server(config)
    with _reporting(*listener.getsockname()[:2]):
        listener.listen(config.backlog)
    (thread := Thread(target=server.run, args=([listener],), name="jblend-http", daemon=True)).start()
    try:
        yield
    finally:
        server.should_exit = True
        while thread.is_alive():
            thread.join(1)
            server.force_exit = overdue()


@contextmanager
def _bound(host: str, port: int) -> Iterator[socket.socket]:
    with _reporting(host, port):
        # asyncio turns off Nagle's delay only for a socket that names its protocol.
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, proto=socket.IPPROTO_TCP)[0]
    with socket.socket(family, kind, protocol) as listener:
        with _reporting(host, port):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a client that has stopped reading
                listener.setsockopt(protocol, socket.TCP_USER_TIMEOUT, PATIENCE * 1000)
            listener.bind(address)
        yield listener


@contextmanager
def _reporting(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise JblendError(f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}") from None
