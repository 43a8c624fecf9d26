"""Hand work to a thread, even where Python no longer allows that."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Value = TypeVar("Value")


def submit_or_run(threads: ThreadPoolExecutor, function: Callable[..., Value], *arguments: Any) -> Future[Value]:
    """Submit the call, or make it here if the executor refuses.

    It refuses once the main thread has ended, though another thread may still use the engine.
    """
    try:
        return threads.submit(function, *arguments)
    except RuntimeError:
        done: Future[Value] = Future()
    done.set_result(function(*arguments))
    return done
