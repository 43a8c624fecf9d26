"""The requests that calibration makes, and what it reads from their pages. It reads only the chunk tokens' part."""

import numpy as np
from jaxtyping import Float

from jblend.engine import Engine, Inspector
from jblend.learn.contexts import Context
from jblend.learn.correction import ChunkKV
from jblend.learn.scoring import TrainingExample
from jblend.messages.request import Request, Sampling
from jblend.profiles import ENDING_TOKENS, Learned, Profile
from jblend.selectors import Calibrated, FullPrefill
from jblend.text.prompt import TokenIds, TokenPrompt

SHORT_ANSWER = Sampling(12, stop='"')


def cached_and_true_kv(engine: Engine, prompt: TokenPrompt) -> tuple[ChunkKV, ChunkKV]:
    """Return the chunk tokens' KV as it is cached, with no correction, and as full prefill computes it."""
    with engine.inspecting(no_recompute_request(engine, prompt, learned=None)) as inspector:
        cached = chunk_kv(inspector)
    with engine.inspecting(engine.input_processor.make_request(prompt, Sampling(1), FullPrefill())) as inspector:
        return cached, chunk_kv(inspector)


def make_training_examples(engine: Engine, prompts: Context, learned: Learned) -> list[TrainingExample]:
    """Pair each question's attention over the corrected KV with the harm that each chunk token does to its answer.

    A token's harm is the attention that full prefill's answer pays it, times the error that the correction leaves,
    summed over the later half of the layers.
    """
    config = engine.input_processor.config
    later_layers = slice(config.layers // 2, None)
    features = engine.input_processor.features(prompts[0])
    examples = []
    for prompt in prompts:  # after the first, the prefix cache holds the documents
        is_first = prompt is prompts[0]  # all have the same chunk KV, so it is read only once
        with engine.inspecting(full_prefill_request(engine, prompt)) as inspector:
            if is_first:
                true_kv = chunk_kv(inspector)[later_layers]
            by_head = answer_attention(inspector)[later_layers]
        with engine.inspecting(no_recompute_request(engine, prompt, learned)) as inspector:
            if is_first:
                error = _relative_error(chunk_kv(inspector)[later_layers], true_kv)
            attention = question_attention(inspector)
        by_kv_head = by_head.reshape(len(by_head), config.kv_heads, -1, by_head.shape[-1]).sum(2)
        harm = (by_kv_head * error).sum((0, 1)) + 1e-20
        examples.append(TrainingExample(attention, features, harm / harm.sum()))
    return examples


def full_prefill_request(
    engine: Engine, prompt: TokenPrompt, continuations: tuple[TokenIds | None, ...] = ()
) -> Request:
    """Make a request that computes the true KV, and gives a short answer."""
    return engine.input_processor.make_request(prompt, SHORT_ANSWER, FullPrefill(), continuations)


def no_recompute_request(engine: Engine, prompt: TokenPrompt, learned: Learned | None) -> Request:
    """Make a request that only places the cached KV, with the correction of `learned` if there is one."""
    profile = Profile((0,), learned)  # at ratio 0 nothing is probed, so any critical layer will do
    return engine.input_processor.with_profile(profile).make_request(prompt, Sampling(1), Calibrated(0))


def chunk_kv(inspector: Inspector) -> ChunkKV:
    """Return the keys (before RoPE) and the values of the chunk tokens."""
    return inspector.kv(inspector.handle.request.prompt.chunk_positions)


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
    return inspector.attention(rows, *counts).take(inspector.handle.request.prompt.chunk_positions, -1)


def _relative_error(kv: ChunkKV, true_kv: ChunkKV) -> Float[np.ndarray, "layers kv_heads chunk_tokens"]:
    """Return each token's distance from the true KV, in units of how much that varies from token to token."""
    variance = true_kv.var(2).sum(-1)[:, :, None]
    return np.sqrt((((kv - true_kv) ** 2).sum(-1) / (variance + 1e-6)).sum(1)).swapaxes(1, 2)
