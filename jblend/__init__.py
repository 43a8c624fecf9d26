"""Cache each document's KV once, reuse it at any position, and recompute only what the question cares about."""

from jblend import selectors
from jblend.engine import Engine, Handle, Inspection, Stats
from jblend.errors import JblendError
from jblend.hooks import Encoder, EncoderInput, Method, Place, Preamble, Transform
from jblend.messages.completion import Answer, Blend, Completion, Usage
from jblend.messages.request import Sampling
from jblend.text.chat import ChatPrompt
from jblend.text.prompt import Prompt, TokenPrompt
from jblend.text.sample import documents as sample_documents
from jblend.text.tool_calls import ToolCall

__all__ = [
    "Answer",
    "Blend",
    "ChatPrompt",
    "Completion",
    "Encoder",
    "EncoderInput",
    "Engine",
    "Handle",
    "Inspection",
    "JblendError",
    "Method",
    "Place",
    "Preamble",
    "Prompt",
    "Sampling",
    "Stats",
    "TokenPrompt",
    "ToolCall",
    "Transform",
    "Usage",
    "sample_documents",
    "selectors",
]
