"""Cache each document's KV once, reuse it at any position, and recompute only what the question cares about."""

from jblend import selectors
from jblend.engine import Engine
from jblend.errors import JblendError
from jblend.messages.completion import Completion
from jblend.messages.request import Sampling
from jblend.text.prompt import Prompt

__all__ = ["Completion", "Engine", "JblendError", "Prompt", "Sampling", "selectors"]
