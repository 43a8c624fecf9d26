"""How far answers over the default's corrected KV are from full prefill's, and the encoding adapter's gradient.

Nothing is recomputed. As in student.py, the gradient goes from the answers to the prompt's KV, and then through one
chunk at a time. The text around the chunks keeps the KV that full prefill gave it.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jblend import ops
from jblend.engine import Engine
from jblend.hooks import Place
from jblend.learn import rows
from jblend.learn.contexts import Context
from jblend.learn.student import Question, summed_kl_of
from jblend.learn.teacher import answer
from jblend.messages.request import Chunk, Sampling
from jblend.model.batch import padded
from jblend.model.weights import Model
from jblend.ops.blending import Lora
from jblend.ops.chunks import KV
from jblend.profiles import Learned
from jblend.profiles.correction import Correction
from jblend.selectors import Calibrated, FullPrefill
from jblend.text.prompt import TokenPrompt

ANSWER_TOKENS = 16
SMALL_KL = 0.02  # a KL far below this is hardly worth lowering
VALUES_WEIGHT = 2


class Loss(NamedTuple):
    """A context's loss."""

    value: float  # summed over its questions
    gradient: Lora
    kl: float  # the mean over its questions of each answer's mean KL


class _Documents(NamedTuple):
    """A context up to its question, padded."""

    true_kv: KV
    is_chunk_token: Bool[np.ndarray, " context"]
    features: Float[np.ndarray, "context features"]


class AdapterLoss:
    """Computes a context's loss, for any values of the adapter. The correction stays as it was fitted."""

    def __init__(self, engine: Engine, learned: Learned) -> None:
        self._engine = engine
        self._processor = engine.input_processor
        self._model = model = engine.info.model
        self._correction = jax.tree.map(jnp.asarray, (learned.correction, *(learned.kv_map or ())))
        self._row_buckets = rows.row_buckets(model.config.context)
        self._context_buckets = rows.context_buckets(model.config.context)
        preamble = self._processor.preamble
        self._preamble_kv = ops.prefill(model, np.array(preamble))[1] if preamble else None

    def __call__(self, adapter: Lora, prompts: Context) -> Loss:
        model = self._model
        start = len(prompts[0].ids) - len(prompts[0].question)
        row_count = self._row_buckets.fit(max(len(prompt.question) for prompt in prompts) + ANSWER_TOKENS)
        size = self._context_buckets.fit(min(start + row_count, model.config.context))
        documents = self._read_documents(prompts[0], start, size)
        chunks = self._processor.make_request(prompts[0], Sampling(1), Calibrated(0)).chunks

        cached = documents.true_kv
        for chunk in chunks:
            encoded = _encode(adapter, model, *self._encoder_input(chunk))
            cached = rows.write_rows(cached, encoded, chunk.start, len(chunk.ids), len(chunk.context))
        corrected, pull_back = jax.vjp(lambda kv: _correct(kv, documents, self._correction), cached)

        losses = []
        corrected_gradient = jax.tree.map(jnp.zeros_like, corrected)
        for target in answer(self._engine, prompts, ANSWER_TOKENS):
            question = Question.of(target, start, row_count, size, ANSWER_TOKENS)
            loss_and_kl, question_gradient = _question_loss(corrected, documents.true_kv, model, question)
            losses.append(jax.device_get(loss_and_kl))
            corrected_gradient = rows.add(corrected_gradient, question_gradient)

        (cached_gradient,) = pull_back(corrected_gradient)
        gradient = jax.tree.map(jnp.zeros_like, adapter)
        for chunk in chunks:
            ids, past = self._encoder_input(chunk)
            chunk_gradient = rows.read_rows(cached_gradient, chunk.start, len(chunk.ids), len(ids), len(chunk.context))
            gradient = rows.add(gradient, _adapter_gradient(adapter, model, ids, past, chunk_gradient))
        values, kls = np.array(losses, float).T
        return Loss(values.sum(), gradient, kls.mean())

    def _read_documents(self, prompt: TokenPrompt, length: int, size: int) -> _Documents:
        """Run full prefill. It leaves the documents in the prefix cache, for the questions to share."""
        with self._engine.inspecting(self._processor.make_request(prompt, Sampling(1), FullPrefill())) as inspector:
            kv = inspector.kv(range(length))
        kv = np.pad(kv.astype(self._model.dtype), ((0, 0), (0, 0), (0, size - length), (0, 0), (0, 0)))
        is_chunk_token = np.isin(np.arange(size), prompt.chunk_positions)
        chunk_features = self._processor.features(prompt)
        features = np.zeros((size, chunk_features.shape[1]), self._model.dtype)
        features[is_chunk_token] = chunk_features
        return _Documents(KV(jnp.asarray(kv[:, 0]), jnp.asarray(kv[:, 1])), is_chunk_token, features)

    def _encoder_input(self, chunk: Chunk) -> tuple[np.ndarray, KV | None]:
        """Return the padded ids of a chunk behind any link, and the KV of the preamble before them."""
        ids = chunk.context + chunk.ids
        bucket = min(self._row_buckets.fit(len(ids)), self._model.config.context - chunk.preamble_length)
        past = jax.tree.map(lambda array: array[:, : chunk.preamble_length], self._preamble_kv)
        return padded(ids, bucket, 0), past


@jax.jit
def _encode(adapter: Lora, model: Model, ids: Array, past: KV | None) -> KV:
    return ops.prefill(model, ids, past=past, adapter=adapter)[1]


@jax.jit
def _adapter_gradient(adapter: Lora, model: Model, ids: Array, past: KV | None, kv_gradient: KV) -> Lora:
    _, pull_back = jax.vjp(lambda adapter: _encode(adapter, model, ids, past), adapter)
    return pull_back(kv_gradient)[0]


@jax.jit
def _correct(cached: KV, documents: _Documents, arrays: tuple[Array, ...]) -> KV:
    """Apply the profile's correction to the chunk tokens, as placing does."""
    correction = Correction(arrays[0], 0, *arrays[1:])

    def one_layer(layer: Array, keys: Array, values: Array) -> tuple[Array, Array]:
        return correction.apply(keys, values, Place(layer, None, None, None, None, documents.features))

    corrected = KV(*jax.vmap(one_layer)(jnp.arange(len(cached.keys)), cached.keys, cached.values))
    is_chunk_token = documents.is_chunk_token[None, :, None, None]
    return jax.tree.map(lambda new, true: jnp.where(is_chunk_token, new, true), corrected, documents.true_kv)


@jax.jit
@partial(jax.value_and_grad, has_aux=True)
def _question_loss(kv: KV, true_kv: KV, model: Model, question: Question) -> tuple[Array, Array]:
    """Return the loss, and the answer's mean KL.

    The KL alone is a noisy guide, so the loss adds how far the question's and the answer's own values are from full
    prefill's, in every layer. Both are logarithms, so that no question outweighs the rest, and no model needs weights.
    """
    hidden, blended = ops.blend(model, question.ids, kv, question.positions)
    kl = summed_kl_of(hidden, model, question) / question.answer_length
    _, exact = ops.blend(model, question.ids, true_kv, question.positions)
    values, true_values = (each.values[:, question.positions].astype(jnp.float32) for each in (blended, exact))
    errors = ((values - true_values) ** 2).sum((2, 3)) / ((true_values**2).sum((2, 3)) + 1e-12)
    is_real = jnp.arange(len(question.positions)) <= question.answer_rows[-1]
    error = errors.mean(0).mean(where=is_real)
    return jnp.log(kl + SMALL_KL) + VALUES_WEIGHT * jnp.log(error + 1e-6), kl
