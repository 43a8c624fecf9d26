"""Measure how far cached KV is from full prefill's, fit a correction to that, and say what harm is left."""

import logging
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jblend.engine import Engine
from jblend.learn import inspecting
from jblend.learn.corpus import Context
from jblend.learn.scoring import TrainingExample
from jblend.profiles import Learned
from jblend.selectors.features import FEATURE_COUNT

log = logging.getLogger(__name__)

RIDGE = 2.0  # in tokens: a feature that few tokens have corrects little


class MeasuredContext(NamedTuple):
    """What comparing with full prefill has shown of one context, in the later half of the layers."""

    prompts: Context
    features: Float[np.ndarray, "chunk_tokens features"]
    kv_error: Float[np.ndarray, "later_layers 2 chunk_tokens kv_heads head_dim"]  # true minus cached, in bfloat16
    kv_variance: Float[np.ndarray, "later_layers 2 kv_heads"]  # of the true KV over tokens, summed over a head
    answer_attention: list[Float[np.ndarray, "later_layers kv_heads chunk_tokens"]]  # for each prompt


class CorrectionFit(NamedTuple):
    """The correction, and the measurements that it was fitted to."""

    correction: Float[np.ndarray, "layers features 2 kv_heads head_dim"]
    contexts: list[MeasuredContext]


def fit_correction(engine: Engine, contexts: list[Context]) -> CorrectionFit:
    """Fit each chunk token's KV error to its features, by ridge regression."""
    config = engine.input_processor.config
    later_layers = slice(config.layers // 2, None)
    # The two sides of the normal equations, for features X and errors Y: X'X + ridge, and X'Y.
    gram = RIDGE * np.eye(FEATURE_COUNT)
    moments = np.zeros((config.layers, 2, FEATURE_COUNT, config.kv_heads * config.head_dim))
    measured_contexts = []
    for number, prompts in enumerate(contexts, 1):
        log.info("comparing cached KV with full prefill's: %d of %d", number, len(contexts))
        last_prompt = prompts[-1]  # all have the same chunk KV, so it is read only once
        answer_attention = []
        for prompt in prompts:  # after the first, the prefix cache holds the documents
            with engine.inspecting(inspecting.full_prefill_request(engine, prompt)) as inspector:
                if prompt is last_prompt:
                    true_kv = inspecting.chunk_kv(inspector)
                by_head = inspecting.answer_attention(inspector)[later_layers]
            by_kv_head = by_head.reshape(len(by_head), config.kv_heads, -1, by_head.shape[-1]).sum(2)
            answer_attention.append(by_kv_head)
        with engine.inspecting(inspecting.no_recompute_request(engine, last_prompt, learned=None)) as inspector:
            kv_error = true_kv - inspecting.chunk_kv(inspector)

        features = engine.input_processor.features(last_prompt)
        gram += features.T @ features
        moments += features.T @ kv_error.reshape(*kv_error.shape[:3], -1)
        later_error = kv_error[later_layers].astype(jnp.bfloat16)
        later_variance = true_kv[later_layers].var(2).sum(-1)
        measured_contexts.append(MeasuredContext(prompts, features, later_error, later_variance, answer_attention))

    weights = (np.linalg.inv(gram) @ moments).swapaxes(1, 2)  # [layers, features, 2, kv_heads * head_dim]
    correction = weights.reshape(*weights.shape[:3], config.kv_heads, -1).astype(np.float16, order="C")
    return CorrectionFit(correction, measured_contexts)


def make_training_examples(engine: Engine, context: MeasuredContext, learned: Learned) -> list[TrainingExample]:
    """Pair each question's attention over the corrected KV with the harm that each chunk token does to its answer.

    A token's harm is the attention that full prefill's answer pays it, times the error that the correction leaves.
    """
    weights = learned.correction[-len(context.kv_error) :].astype(np.float32).swapaxes(1, 2)
    predicted_error = (context.features @ weights.reshape(*weights.shape[:3], -1)).reshape(context.kv_error.shape)
    residual = context.kv_error.astype(np.float32) - predicted_error
    relative_squares = (residual**2).sum(-1) / (context.kv_variance[:, :, None] + 1e-6)
    relative_error = np.sqrt(relative_squares.sum(1)).swapaxes(1, 2)  # [later_layers, kv_heads, chunk_tokens]

    examples = []
    for prompt, answer_attention in zip(context.prompts, context.answer_attention, strict=True):
        with engine.inspecting(inspecting.no_recompute_request(engine, prompt, learned)) as inspector:
            attention = inspecting.question_attention(inspector)
        harm = (answer_attention * relative_error).sum((0, 1)) + 1e-20
        examples.append(TrainingExample(attention, context.features, harm / harm.sum()))
    return examples
