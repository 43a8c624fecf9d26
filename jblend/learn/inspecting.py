"""The requests that calibration makes, and what it reads from their pages. It reads only the chunk tokens' part."""

import numpy as np
from jaxtyping import Float

from jblend.engine import Engine, Inspector
from jblend.messages.request import Request, Sampling
from jblend.profiles import ENDING_TOKENS, Learned, Profile
from jblend.selectors import Calibrated, FullPrefill
from jblend.text.prompt import TokenIds, TokenPrompt

SHORT_ANSWER = Sampling(12, stop='"')


def full_prefill_request(
    engine: Engine, prompt: TokenPrompt, continuations: tuple[TokenIds | None, ...] = ()
) -> Request:
    """Make a request that computes the true KV, and gives a short answer."""
    return engine.input_processor.make_request(prompt, SHORT_ANSWER, FullPrefill(), continuations)


def no_recompute_request(engine: Engine, prompt: TokenPrompt, learned: Learned | None) -> Request:
    """Make a request that only places the cached KV, with the correction of `learned` if there is one."""
    profile = Profile((0,), learned)  # at ratio 0 nothing is probed, so any critical layer will do
    return engine.input_processor.with_profile(profile).make_request(prompt, Sampling(1), Calibrated(0))


def chunk_kv(inspector: Inspector) -> Float[np.ndarray, "layers 2 chunk_tokens kv_heads head_dim"]:
    """Return the keys (before RoPE) and the values of the chunk tokens."""
    return inspector.kv(_chunk_positions(inspector))


def answer_attention(inspector: Inspector) -> Float[np.ndarray, "layers heads chunk_tokens"]:
    """Return the mean attention of the rows that produced the answer. They start at the prompt's last token."""
    first_row = len(inspector.handle.request.prompt.ids) - 1
    answer_length = len(inspector.handle.result().token_ids)
    return _attention_to_chunks(inspector, range(first_row, first_row + answer_length), answer_length)[0]


def question_attention(inspector: Inspector) -> Float[np.ndarray, "2 layers heads chunk_tokens"]:
    """Return the mean attention of the whole question, and that of its last `ENDING_TOKENS` tokens."""
    prompt = inspector.handle.request.prompt
    rows = range(len(prompt.ids) - len(prompt.question), len(prompt.ids))
    return _attention_to_chunks(inspector, rows, len(rows), min(ENDING_TOKENS, len(rows)))


def _attention_to_chunks(inspector: Inspector, rows: range, *counts: int) -> np.ndarray:
    chunks = _chunk_positions(inspector)
    return inspector.attention(rows, *counts)[..., chunks.start : chunks.stop].copy()  # a view would keep the rest


def _chunk_positions(inspector: Inspector) -> range:
    prompt = inspector.handle.request.prompt
    return range(len(prompt.prefix), len(prompt.ids) - len(prompt.question))
